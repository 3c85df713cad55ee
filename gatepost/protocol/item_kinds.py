"""The four kinds of item that a server lists."""

from typing import Any, NamedTuple

from mcp.shared.subscriptions import PromptsListChanged, ResourcesListChanged, ServerEvent, ToolsListChanged
from mcp_types.methods import serialize_server_result

from gatepost.protocol.versions import ProtocolVersion


class ItemKind(NamedTuple):
    list_method: str
    list_field: str
    """The field of a list result that holds the items."""
    key_field: str
    """The field of an item by which requests refer to it."""
    list_changed_event: ServerEvent


ITEM_KINDS = {
    "tool": ItemKind("tools/list", "tools", "name", ToolsListChanged()),
    "prompt": ItemKind("prompts/list", "prompts", "name", PromptsListChanged()),
    "resource": ItemKind("resources/list", "resources", "uri", ResourcesListChanged()),
    "template": ItemKind("resources/templates/list", "resourceTemplates", "uriTemplate", ResourcesListChanged()),
}
KINDS_BY_LIST_METHOD = {kind.list_method: name for name, kind in ITEM_KINDS.items()}


def serialize_list_item(kind: str, version: ProtocolVersion, item: dict[str, Any]) -> dict[str, Any]:
    """Return one item of a list as the SDK serializes it for `version`. Raises `ValidationError`."""
    method, field, *_ = ITEM_KINDS[kind]
    page = {field: [item], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    serialized_item: dict[str, Any] = serialize_server_result(method, version.name, page)[field][0]
    return serialized_item
