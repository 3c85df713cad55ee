"""The sign-in page."""

from collections.abc import Iterable
from html import escape

from starlette.responses import HTMLResponse

_STYLE = """
:root { color-scheme: light dark; --line: #8885; --accent: #1f5fd1; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 28rem; margin: 3rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; margin: 0 0 .5rem; }
p, label, footer { overflow-wrap: anywhere; }
fieldset { border: 1px solid var(--line); border-radius: .5rem; margin: 1rem 0; padding: .5rem 1rem .75rem; }
legend { font-weight: 600; padding: 0 .4rem; }
label { display: block; padding: .2rem 0; }
input { margin-right: .6rem; accent-color: var(--accent); }
button { font: inherit; padding: .5rem 1.4rem; margin-right: .5rem; border-radius: .4rem; cursor: pointer;
         border: 1px solid var(--line); background: none; color: inherit; }
button[value=allow] { background: var(--accent); border-color: var(--accent); color: #fff; }
footer { margin-top: 2rem; font-size: .85rem; opacity: .75; }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"


def render_sign_in_page(
    client_name: str, resource: str, redirect_uri: str, users: Iterable[str], scopes: dict[str, bool]
) -> HTMLResponse:
    """Render the consent form, which posts to its own URL. `scopes` maps each scope to its initial checked state."""
    user_choices = "".join(_render_input("radio", "user", user, index == 0) for index, user in enumerate(users))
    scope_choices = "".join(_render_input("checkbox", "scope", scope, checked) for scope, checked in scopes.items())
    body = f"""<p><strong>{escape(client_name[:200])}</strong> wants to use {escape(resource)}</p>
<form method="post">
<fieldset><legend>Sign in as</legend>{user_choices}</fieldset>
<fieldset><legend>Scopes to grant</legend>{scope_choices or "None requested."}</fieldset>
<button name="decision" value="allow">Allow</button><button name="decision" value="deny">Deny</button>
</form>
<footer>You will return to {escape(redirect_uri)}<br>This issuer is for development, and has no passwords.</footer>"""
    return _render_page("Sign in", body, 200)


def render_error_page(description: str) -> HTMLResponse:
    return _render_page("Cannot sign in", f"<p>{escape(description)}</p>", 400)


def _render_input(input_type: str, name: str, value: str, checked: bool) -> str:
    text = escape(value)
    return f'<label><input type="{input_type}" name="{name}" value="{text}"{" checked" * checked}>{text}</label>'


def _render_page(title: str, body: str, status: int) -> HTMLResponse:
    head = f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_STYLE}</style>'
    page = f'<!doctype html><html lang="en"><head>{head}</head><body><h1>{title}</h1>{body}</body></html>'
    return HTMLResponse(
        page, status, {"content-security-policy": _CONTENT_SECURITY_POLICY, "cache-control": "no-store"}
    )
