"""An upstream's `include` and `exclude` patterns, applied to every spelling of a URI."""

import fnmatch
import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mcp.shared.uri_template import UriTemplate

from gatepost.gateway.uri_forms import (
    MAX_URI_LENGTH,
    get_all_forms,
    get_interpretations,
    get_slash_variants,
    normalize_uri,
)
from gatepost.handlers.completions import MAX_COMPLETION_VALUES

# Neither the `?` that starts a query nor the brackets of an IPv6 address are wildcards.
_WILDCARD = re.compile(r"\*|\?(?![^/?=]*=)|(?<!://)\[!?\]?[^\]]*\]")
_TEMPLATE_EXPRESSION = re.compile(r"\{[^{}]*\}")
_RESERVED_EXPANSION = re.compile(r"\{[+#]")
_SCHEME = re.compile(r"[\w.+-]{1,64}(?=:)", re.ASCII)
MAX_COMPLETION_FORM_LENGTH = 200_000
"""Characters of all the URI forms that are compared for one completion."""
MAX_COMPLETION_CONTEXT_LENGTH = 512
"""Characters of a completion's other arguments, which are normalized again with each value."""
_FIRST_PLACEHOLDER = 0x100000
"""Private-use characters replace a pattern's wildcards while it is normalized, so that `%2A` stays a literal."""


class _UriPattern:
    def __init__(self, pattern: str) -> None:
        self._wildcards: dict[int, str] = {}
        normalized = normalize_uri(_WILDCARD.sub(self._add_placeholder, pattern))
        self.name_prefix = "" if ":" in normalized else re.split(r"[^a-z0-9_.-]", normalized, maxsplit=1)[0]
        """The literal start of a pattern such as `delete_*`. It matches only URIs whose scheme starts with that."""
        path, _, query = normalized.partition("?")
        self._verbatim = re.compile(fnmatch.translate(pattern.lower()))
        self._normalized = self._compile([normalized])
        self._without_suffix = self._compile(
            [normalized, path, normalized.partition("#")[0], normalized.partition(";")[0]]
        )
        self._lenient_path = self._compile(get_slash_variants(path))
        self._query_parameters = [self._compile([parameter]) for parameter in query.split("&") if parameter]

    def matches_normalized(self, uri: str) -> bool:
        return bool(self._normalized.match(normalize_uri(uri)))

    def matches_verbatim(self, uri: str) -> bool:
        return bool(self._verbatim.match(uri.lower()))

    def matches_all(self, interpretations: Iterable[str]) -> bool:
        return all(map(self._without_suffix.match, interpretations))

    def matches_any(self, lenient_forms: set[str]) -> bool:
        """The pattern's query parameters may appear in any order, and among others."""
        if not any(map(self._lenient_path.match, lenient_forms)):
            return False
        return all(
            any(expected.match(parameter) for form in lenient_forms for parameter in re.split("[?&#]", form)[1:])
            for expected in self._query_parameters
        )

    def _add_placeholder(self, wildcard: re.Match[str]) -> str:
        code_point = _FIRST_PLACEHOLDER + len(self._wildcards)
        self._wildcards[code_point] = wildcard[0].lower()
        return chr(code_point)

    def _compile(self, forms: Iterable[str]) -> re.Pattern[str]:
        return re.compile("|".join(fnmatch.translate(glob.escape(form).translate(self._wildcards)) for form in forms))


class UriFilter:
    """`exclude` applies if any interpretation of a URI matches, and `include` only if all do."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._includes_all = "*" in include
        self.is_active = bool(exclude) or not self._includes_all
        self._include = [_UriPattern(pattern) for pattern in include]
        self._exclude = [_UriPattern(pattern) for pattern in exclude]
        self._name_prefixes = tuple(pattern.name_prefix for pattern in self._exclude)
        # A pattern such as `db://users/{id}` names a template, and so the URIs that the template matches.
        self._included_templates = [_UriPattern(pattern) for pattern in include if "{" in pattern]
        self._excluded_templates = [
            (_count_literal_characters(pattern), _UriPattern(_TEMPLATE_EXPRESSION.sub("*", pattern)))
            for pattern in exclude
            if "{" in pattern
        ]

    def allows_listed(self, uri: str) -> bool:
        """Whether to serve a resource or a template that the upstream lists as `uri`."""
        if self.is_excluded(uri):
            return False
        return self._includes_all or any(
            pattern.matches_verbatim(uri) or pattern.matches_normalized(uri) for pattern in self._include
        )

    def allows_expansion(self, uri: str, template: str) -> bool:
        """Whether to serve a client's `uri`, which matches the allowed `template`."""
        if not self.is_active:
            return True
        if self.is_excluded(uri, template):
            return False
        if self._includes_all or any(pattern.matches_normalized(template) for pattern in self._included_templates):
            return True
        # In `{name}`, an encoded delimiter is data. The value of `{+name}` is part of a URI, and may be parsed again.
        is_reserved = _RESERVED_EXPANSION.search(template)
        interpretations = get_interpretations(uri) if is_reserved else get_interpretations(uri, encoded_delimiters="\0")
        return any(
            pattern.matches_normalized(uri) and pattern.matches_all(interpretations) for pattern in self._include
        )

    def is_excluded(self, uri: str, template: str | None = None) -> bool:
        """`template` is the allowed one that `uri` expands, if any."""
        return self._applies_to_scheme(uri) and self._matches_exclude(uri, get_all_forms(uri), template)

    def _applies_to_scheme(self, uri: str) -> bool:
        """Whether any URI with the scheme of `uri` can be rejected. No normalization changes a plain scheme."""
        if not self._includes_all:
            return True
        if (match := _SCHEME.match(uri)) is None:
            return self.is_active
        return match[0].lower().startswith(self._name_prefixes)

    def _matches_exclude(self, uri: str, forms: set[str], template: str | None) -> bool:
        if not forms or any(pattern.matches_verbatim(uri) or pattern.matches_any(forms) for pattern in self._exclude):
            return True
        # The upstream may route the URI to an excluded template, unless `template` is a special case of that one.
        return template is not None and any(
            pattern.matches_any(forms)
            and not (
                _count_literal_characters(template) > literal_count
                and pattern.matches_any(get_all_forms(_TEMPLATE_EXPRESSION.sub("{}", template)))
            )
            for literal_count, pattern in self._excluded_templates
        )

    def filter_result(self, method: str, params: Mapping[str, Any], result: dict[str, Any]) -> None:
        """Remove from `result` the contents of excluded resources, and the completion values that name one."""
        if method == "resources/read":
            result["contents"] = [
                item
                for item in result["contents"]
                if not (isinstance(item, dict) and self.is_excluded(str(item.get("uri"))))
            ]
        elif method == "completion/complete" and params["ref"]["type"] == "ref/resource":
            if not self._applies_to_scheme(params["ref"]["uri"]):
                return
            values = result["completion"].get("values")
            if isinstance(values, list) and (allowed_values := self._filter_completions(params, values)) != values:
                result["completion"] = {"values": allowed_values}

    def _filter_completions(self, params: Mapping[str, Any], values: list[Any]) -> list[Any]:
        try:
            template = UriTemplate.parse(params["ref"]["uri"])
        except ValueError:
            return []
        arguments = dict.fromkeys(template.variable_names, "_") | ((params.get("context") or {}).get("arguments") or {})
        name, typed_value = params["argument"]["name"], params["argument"]["value"]
        if sum(len(arguments[variable]) for variable in template.variable_names) > MAX_COMPLETION_CONTEXT_LENGTH:
            return []
        remaining_length = MAX_COMPLETION_FORM_LENGTH

        def is_excluded(value: str) -> bool:
            nonlocal remaining_length
            if remaining_length <= 0 or len(value) > MAX_URI_LENGTH:
                return True
            try:
                uri = template.expand(arguments | {name: value})
            except ValueError:
                return True
            forms = get_all_forms(uri)
            remaining_length -= sum(map(len, forms)) or len(uri)
            return self._matches_exclude(uri, forms, params["ref"]["uri"])

        # Values may be relative to the typed directory. The typed value itself is only a prefix.
        if re.search(r"[/\\%]", typed_value) and is_excluded(typed_value + "_"):
            return []
        return [value for value in values[:MAX_COMPLETION_VALUES] if not is_excluded(str(value))]


def _count_literal_characters(template: str) -> int:
    return len(_TEMPLATE_EXPRESSION.sub("", template))
