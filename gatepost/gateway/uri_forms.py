"""The forms to which an upstream may normalize a URI. They are only compared; the URI is forwarded unchanged."""

import re
import unicodedata
from contextlib import suppress
from urllib.parse import unquote

from pydantic_core import Url

from gatepost.utils.urls import DEFAULT_PORTS

MAX_URI_LENGTH = 8192
MAX_DECODING_PASSES = 4

_C0_AND_SPACE = "".join(map(chr, range(0x21)))
# URL parsers drop tabs and newlines anywhere. IDNA and some file systems drop the invisible characters.
_IGNORED_CHARACTERS = re.compile(r"[\t\n\r\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufeff]")
_PARENT_SEGMENT = re.compile(r"(?:^|[/\\:=?#&]) *\.\. *(?:$|[/\\?#&;\0])")
_URI_PARTS = re.compile(r"([^:/?#]+):(/*)([^/?#]*)(.*)", re.DOTALL)
_SUFFIX_DELIMITERS = "?#;\0"
_SEGMENT = r"[\w~-]++(?:\.[\w~-]++)*+"
_NETWORK_SCHEME = f"(?:{'|'.join(DEFAULT_PORTS)})"
_DOMAIN = r"(?![^/]*xn--)(?:[a-z\d-]++\.)*+[a-z][a-z\d-]*+"  # neither IDNA nor an IP address
_PLAIN_URI = re.compile(
    rf"(?:file://|{_NETWORK_SCHEME}://{_DOMAIN})(?:/{_SEGMENT})++"
    rf"|(?!file:|{_NETWORK_SCHEME}:)[a-z][a-z\d+-]*+://{_SEGMENT}(?:/{_SEGMENT})*+",
    re.ASCII | re.IGNORECASE,
)


class AmbiguousUriError(ValueError):
    """The resource that the URI names depends on how the upstream parses it."""


def get_decoding_stages(uri: str) -> list[str]:
    """Return `uri` after each pass of percent-decoding and Unicode folding, until a pass changes nothing."""
    stages = [_IGNORED_CHARACTERS.sub("", uri).strip(_C0_AND_SPACE).lower()]
    while len(stages[-1]) <= MAX_URI_LENGTH and len(stages) <= MAX_DECODING_PASSES + 1:
        if (decoded := _decode_once(stages[-1])) == stages[-1]:
            return stages
        stages.append(decoded)
    raise AmbiguousUriError(
        f"it has more than {MAX_URI_LENGTH} characters or {MAX_DECODING_PASSES} layers of percent-encoding"
    )


def normalize_uri(uri: str) -> str:
    """Return the canonical form of all equivalent spellings. `..` segments are kept."""
    if _is_plain(uri):
        return uri.lower()
    text = get_decoding_stages(uri)[-1].replace("\\", "/")
    if (parts := _URI_PARTS.fullmatch(text)) is None:
        return _normalize_path(text)
    scheme, slashes, authority, path = parts.groups()
    if scheme == "file":
        if len(slashes) != 2 or re.fullmatch(r"\.|[a-z][:|]", authority):
            authority, path = "", f"/{authority}{path}"
        path = re.sub(r"^/([a-z])\|", r"/\1:", _normalize_path(path))
        return f"file://{'' if authority == 'localhost' else authority}{path}"
    if scheme in DEFAULT_PORTS:
        authority = re.sub(r":0++(?=\d+$)", ":", authority).removesuffix(f":{DEFAULT_PORTS[scheme]}")
        return f"{scheme}://{re.sub(r'\.(?=:|$)', '', authority.removesuffix(':'))}{_normalize_path(path)}"
    return f"{scheme}:{slashes[:3]}{authority}{_normalize_path(path)}"


def get_interpretations(uri: str, encoded_delimiters: str = _SUFFIX_DELIMITERS) -> set[str]:
    """Return the normalized `uri`, with and without each suffix that a parser may drop. Raises `AmbiguousUriError`.

    A `..` segment is rejected, not resolved: its target depends on the order of decoding and resolving, on symbolic
    links, and on the directory to which the upstream maps a template. `encoded_delimiters` start a suffix even if
    they are percent-encoded.
    """
    if _is_plain(uri):
        return {uri.lower()}
    stages = get_decoding_stages(uri)
    if _PARENT_SEGMENT.search(stages[-1]):
        raise AmbiguousUriError("it has a '..' segment")
    if any(map(_has_ambiguous_authority, stages)):
        raise AmbiguousUriError("its authority contains an encoded delimiter or a backslash")
    prefixes = {
        stage.partition(delimiter)[0]
        for index, stage in enumerate(stages)
        for delimiter in (encoded_delimiters if index else _SUFFIX_DELIMITERS)
        if delimiter in stage
    }
    return {normalize_uri(text) for text in (stages[-1], *prefixes)}


def get_all_forms(uri: str) -> set[str]:
    """Return the lenient forms of every interpretation of `uri`. Empty if it is ambiguous."""
    if _is_plain(uri):
        scheme, _, rest = (lowercase_uri := uri.lower()).partition(":")
        return {lowercase_uri, f"{scheme}:{rest.lstrip('/')}"}
    try:
        return {form for normalized in get_interpretations(uri) for form in get_lenient_forms(normalized)}
    except AmbiguousUriError:
        return set()


def get_lenient_forms(normalized_uri: str) -> set[str]:
    """Return `normalized_uri`, and the forms that lenient parsers and file systems treat as equivalent."""
    forms = {normalized_uri, re.sub(r"^([^:/]+://)[^/?#]*@", r"\1", normalized_uri)}  # without userinfo
    if normalized_uri.startswith("file:"):
        forms.add(re.sub(r"^file://[^/]*", "file://", normalized_uri))
    elif normalized_uri.partition(":")[0] in DEFAULT_PORTS:
        with suppress(ValueError):  # IDNA, the notations of an IP address, and an empty path
            url = Url(normalized_uri)
            forms |= {normalize_uri(str(url)), normalize_uri(url.unicode_string())}
        forms |= {re.sub(r"^([^:/]+://)[^/?#]*@", r"\1", form) for form in forms}
    # Windows drops a segment's trailing dots and spaces, and servlet containers drop its parameters.
    forms |= {"/".join(part.partition(";")[0].rstrip(". ") for part in form.split("/")) for form in forms}
    return {variant for form in forms for variant in get_slash_variants(form)}


def get_slash_variants(normalized_uri: str) -> set[str]:
    """Return `normalized_uri` with and without its trailing slash and the slashes after its scheme."""
    forms = {normalized_uri, re.sub(r"^([^:/]+:)(?:\.?/)+", r"\1", normalized_uri)}
    return forms | {form.rstrip("/") for form in forms}


def _is_plain(uri: str) -> bool:
    """Whether every parser reads `uri` identically, so that normalizing changes only its case."""
    return len(uri) <= MAX_URI_LENGTH and _PLAIN_URI.fullmatch(uri) is not None


def _decode_once(text: str) -> str:
    text = unquote(text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
    return _IGNORED_CHARACTERS.sub("", text).strip(_C0_AND_SPACE).lower()


def _normalize_path(path: str) -> str:
    return re.sub(r"/(?:\.?/)*(?:\.(?=$|[?#]))?", "/", path)


def _has_ambiguous_authority(uri: str) -> bool:
    """As in `https://a.example%2F@b.example/`, whose host is `a.example` if it is decoded before it is parsed."""
    if (parts := _URI_PARTS.fullmatch(uri)) is None:
        return False
    scheme, slashes, authority, path = parts.groups()
    if not (scheme in DEFAULT_PORTS or slashes == "//") or not re.search(
        r"[/\\?#]", get_decoding_stages(authority)[-1]
    ):
        return False
    return "@" in authority or (path.startswith("/") and (scheme == "file" or scheme in DEFAULT_PORTS))
