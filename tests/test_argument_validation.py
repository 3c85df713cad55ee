"""Early termination of validation, coercion of numbers, ignored arguments and tuple schemas."""

import base64
import dataclasses
import datetime
import decimal
import enum
import sys
import tracemalloc
import uuid
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    HttpUrl,
    Json,
    JsonValue,
    PrivateAttr,
    SecretStr,
    StrictStr,
    ValidationError,
    create_model,
)

from gatepost import Server, tool
from gatepost.gateway import Upstream
from tests.handler_support import call_definition, call_tool, create_echo_tool, list_tool
from tests.support import ROOT, get_text, run_command, serve_app

ITEM_COUNT = 20_000
rejected_values = []


def reject_negative(value):
    if value < 0:
        rejected_values.append(value)
        raise ValueError("must be >= 0")
    return value


CountedInt = Annotated[int, AfterValidator(reject_negative)]


class Row(BaseModel):
    id: int
    name: str


class Batch(BaseModel):
    items: list[CountedInt]


class CustomInit(Batch):
    def __init__(self, **data):
        super().__init__(**data)


@dataclasses.dataclass
class DataclassBatch:
    items: list[CountedInt]


class TypedDictBatch(TypedDict):
    items: list[CountedInt]


class TypedExtras(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, TypedExtras | None]


class ForbidExtra(BaseModel, extra="forbid"):
    user_id: int = Field(alias="userId")


class StrictForbidExtra(BaseModel, extra="forbid", strict=True):
    day: datetime.date


class Tree(BaseModel):
    size: int
    left: Tree | None = None
    right: Tree | None = None


class And(BaseModel):
    all: bool
    terms: list[And | Or]


class Or(BaseModel):
    any: bool
    terms: list[And | Or]


@pytest.mark.parametrize("item_count", [3000, ITEM_COUNT])
@pytest.mark.parametrize(
    ("annotation", "shape"),
    [
        *((origin[CountedInt], "array") for origin in (list, set, frozenset, deque, Sequence)),
        *((origin[str, CountedInt], "object") for origin in (dict, Mapping, OrderedDict)),
        (tuple[CountedInt, ...], "array"),
        (list[CountedInt] | set[CountedInt] | None, "array"),
        *((record, "field") for record in (Batch, DataclassBatch, TypedDictBatch)),
        (Json[list[CountedInt]], "text"),
    ],
)
async def test_validation_stops_early(annotation, shape, item_count):
    items = [-1] * item_count
    value = {"array": items, "field": {"items": items}, "text": str(items)}.get(shape)
    rejected_values.clear()
    result = await call_definition(
        create_echo_tool(annotation), value=value or dict.fromkeys(map(str, range(item_count)), -1)
    )
    assert get_text(result).startswith("Invalid arguments: value")
    assert 0 < len(rejected_values) <= 200


async def test_extra_keys_are_not_validated_in_exponential_time():
    value = None
    for _ in range(30):
        value = dict.fromkeys(map(str, range(1001))) | {"child": value}
    assert not (await call_definition(create_echo_tool(TypedExtras), value=value))["isError"]


class OptionalAttributes(BaseModel, from_attributes=True):
    real: int = 0


@pytest.mark.parametrize(
    "annotation",
    [
        *(int, str | int, Any, Path, Tree, list[And | Or], And | Or, OptionalAttributes, CustomInit, DataclassBatch),
        *(Annotated[int, BeforeValidator(len)], int | Any, Annotated[list[int], AfterValidator(sorted)] | None),
    ],
)
async def test_missing_field_error_names_field_in_large_input(annotation):
    record = create_model("Record", user_id=(annotation, Field(alias="userId")))
    text = get_text(await call_definition(create_echo_tool(record), value={"other": [0] * ITEM_COUNT}))
    assert text == "Invalid arguments: value.userId: Field required"


type Document = dict[str, Document] | list[Document] | str | int | None


async def test_flat_input_for_a_recursive_union_has_no_time_limit(monkeypatch):
    monkeypatch.setattr("gatepost.handlers.schemas.validation.UNION_CPU_SECONDS", -60)
    assert not (await call_definition(create_echo_tool(Document), value={"samples": [1] * ITEM_COUNT}))["isError"]


async def test_input_over_memory_or_copy_limit_is_rejected():
    many_arrays, deeply_nested = [[[[[]]]]] * 200_000, [0] * 200_000
    for _ in range(100):
        deeply_nested = [deeply_nested]
    assert "too many arrays" in get_text(await call_definition(create_echo_tool(list[Any]), value=many_arrays))
    assert "too many deeply nested" in get_text(await call_definition(create_echo_tool(Document), value=deeply_nested))
    assert not (await call_definition(create_echo_tool(list[str]), value=["[" * 1_000_000]))["isError"]


def create_tree(depth):
    return {"left": create_tree(depth - 1), "right": create_tree(depth - 1)} if depth else {}


async def test_errors_in_a_recursive_model_are_bounded():
    definition = create_echo_tool(Tree)
    assert "value.left.right.size: Field required" in get_text(await call_definition(definition, value=create_tree(2)))
    text = get_text(await call_definition(definition, value=create_tree(13)))
    assert "value.size: Field required" in text and text.count(";") == 2


async def test_recursive_union_does_not_take_exponential_time():
    def create_nested_term(depth):
        return {"all": True, "terms": [create_nested_term(depth - 1)] if depth else []}

    definition = create_echo_tool(And | Or)
    assert get_text(await call_definition(definition, value=create_nested_term(4))).count("And(") == 5
    text = get_text(await call_definition(definition, value={"all": True}))
    assert text.startswith("Invalid arguments: value.And.terms: Field required")
    assert (await call_definition(definition, value={"all": True, "terms": [{}, create_nested_term(60)]}))["isError"]
    assert "nested too deeply" in get_text(await call_definition(definition, value=create_nested_term(60)))


@pytest.mark.parametrize("padding", ["", "x" * 20_000], ids=["short", "long"])
async def test_small_input_reports_every_error_path(padding):
    text = get_text(await call_definition(create_echo_tool(list[Row]), value=[{"name": padding}] * 25))
    assert all(f"value.{index}.id: Field required" in text for index in range(20)) and text.endswith("and 5 more")


class Color(enum.Enum):
    RED = "red"


class StrictRecord(BaseModel, strict=True):
    pair: tuple[datetime.date, uuid.UUID]
    colors: set[Color]
    counts: dict[int, decimal.Decimal]
    batch: DataclassBatch
    path: Path


STRICT_RECORD = {
    "pair": ["2027-01-04", str(uuid.UUID(int=1))],
    "colors": ["red"],
    "counts": {"1": 1.5},
    "batch": {"items": [1]},
    "path": "/a",
}
SAMPLE_VALUES = [
    *(None, True, 1, 1.0, 1.5, "1", "red", "2027-01-04", "[1]", "192.0.2.1", "https://example.com/", [], [1], ["1"]),
    *({}, {"id": "1", "name": 2}, {"items": [1]}, {"day": "2027-01-04"}, {"day": 0}, {"size": 1, "left": {"size": 2}}),
    *(STRICT_RECORD, STRICT_RECORD | {"counts": {"1": []}}, STRICT_RECORD | {"batch": {"items": ["1"]}}),
]


@pytest.mark.parametrize(
    "annotation",
    [
        *(StrictRecord, StrictForbidExtra, Row, Row | Batch | dict, CustomInit, Tree, Json[list[int]], Sequence[int]),
        *(datetime.date | str, str | datetime.date, Color | str, bytes | str, int | float, float | decimal.Decimal),
        *(list[bytes] | list[str], dict[str, int] | int, Literal["1"] | int | str, StrictStr),
        *(tuple[int, ...] | list[int], set[int], bytes, Path | int, HttpUrl, IPv4Address, SecretStr, JsonValue),
        *(Any, ForbidExtra),
    ],
)
async def test_large_and_small_inputs_validate_identically(annotation):
    @tool
    async def work(value: annotation, padding: str = "") -> str:
        return repr(value)

    server = Server("s", tools=[work])
    for value in SAMPLE_VALUES:
        small, large = [await call_tool(server, value=value, padding=padding) for padding in ("", "x" * 200_000)]
        assert small == large, value


class RenamingInit(BaseModel):
    count: int

    def __init__(self, **data):
        super().__init__(count=data["total"])


class Level(enum.IntEnum):
    LOW = 1


class StrictLevels(BaseModel, strict=True):
    counts: dict[Level, int]


PARIS_NOON = datetime.datetime(2027, 1, 4, 12, tzinfo=ZoneInfo("Europe/Paris"))


@pytest.mark.parametrize(
    ("annotation", "argument", "expected"),
    [
        (Annotated[datetime.datetime, BeforeValidator(lambda _: PARIS_NOON)], "noon", PARIS_NOON),
        (Annotated[bytes, BeforeValidator(base64.b64decode)], "iVBORw==", b"\x89PNG"),
        (Annotated[str, AfterValidator(lambda _, info: info.mode)], "", "json"),
        (Annotated[str, AfterValidator(lambda _, info: info.data["padding"][0])], "", "x"),
        (RenamingInit, {"total": 1}, RenamingInit(total=1)),
        (tuple[int, int] | list[float], [1, 2], (1, 2)),
        (StrictLevels, {"counts": {"1": 2}}, StrictLevels(counts={Level.LOW: 2})),
    ],
)
async def test_large_input_is_validated_in_json_mode(annotation, argument, expected):
    @tool
    async def work(padding: Any, value: annotation, tags: tuple[str, ...] = ()) -> str:
        return repr(value)

    assert get_text(await call_definition(work, padding="x" * 200_000, value=argument)) == repr(expected)


@pytest.mark.parametrize("annotation", [Any, dict[str, Any]])
async def test_handler_cannot_mutate_a_large_request(annotation):
    @tool
    async def work(value: annotation) -> None:
        value["items"].clear()

    value = {"items": [0] * 100_000}
    assert not (await call_definition(work, value=value))["isError"]
    assert len(value["items"]) == 100_000


async def test_last_item_of_a_large_input_is_validated():
    rows = [{"id": 1, "name": "a"}] * ITEM_COUNT
    text = get_text(await call_definition(create_echo_tool(list[Row]), value=[*rows, {"id": 1}]))
    assert text == f"Invalid arguments: value.{ITEM_COUNT}.name: Field required"


async def test_unbounded_error_list_is_counted_and_not_listed():
    def validate_as_batch(items):
        return Batch(items=items)

    definition = create_echo_tool(Annotated[list[int], AfterValidator(validate_as_batch)])
    text = get_text(await call_definition(definition, value=[-1] * ITEM_COUNT))
    assert text == f"Invalid arguments: value: {ITEM_COUNT} validation errors, which is too many to list"


async def test_argument_classes_are_not_modified():
    await call_definition(create_echo_tool(tuple[Batch, Row]), value=[{"items": [-1] * ITEM_COUNT}, {}])
    with pytest.raises(ValidationError, match="2 validation errors"):
        Batch(items=[-1, -1])
    with pytest.raises(ValidationError, match="valid string"):
        Row(id=1, name=1)


MEMORY_PROGRAM = """
import asyncio, resource, sys
from pydantic import create_model
from gatepost import Server
from tests.handler_support import call_tool, create_echo_tool

Row = create_model("Row", **{f"field{index}": int for index in range(20)})
items = [{} for _ in range(130_000)]
cases = [(list[Row], items), (list[Row] | int, items), (Row, {"other": items}), (Row | int, {"other": items})]
calls = [(Server("s", tools=[create_echo_tool(annotation)]), value) for annotation, value in cases]
baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for server, value in calls:
    assert asyncio.run(call_tool(server, value=value))["isError"]
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline)
"""


async def test_rejecting_a_large_input_takes_little_memory():
    exit_code, output = await run_command(sys.executable, "-c", MEMORY_PROGRAM, cwd=ROOT)
    assert exit_code == 0, output
    assert int(output) * (1 if sys.platform == "darwin" else 1024) < 50 * 2**20


class Defaults(BaseModel, extra="allow"):
    tags: list[str] = Field(default_factory=list)
    row: Row = Row(id=1, name="a")
    matrix: list[list[int]] = [[0] * 20] * 2
    _cache: dict = PrivateAttr(default_factory=dict)


@dataclasses.dataclass
class DataclassDefaults:
    size: int = 0
    tags: set[str] = dataclasses.field(default_factory=set)


Wide = create_model("Wide", **{f"field{index}": (int, 0) for index in range(100)})
Nested = create_model("Nested", wide=(Wide, Field(default_factory=Wide)))


@pytest.mark.parametrize("record", [create_model("Empty"), Wide, Nested, Defaults, DataclassDefaults])
async def test_item_size_bounds_the_allocated_bytes(record):
    allocated_sizes = []

    @tool
    async def work(items: list[record]) -> None:
        allocated_sizes.append(tracemalloc.get_traced_memory()[0] / len(items))

    server, items = Server("s", tools=[work]), [{} for _ in range(2000)]
    tracemalloc.start()
    try:
        await call_tool(server, items=items)
    finally:
        tracemalloc.stop()
    [handler] = server._core.catalog.local
    assert allocated_sizes[0] <= handler.item_sizes.object <= 5 * allocated_sizes[0]


def test_item_sizes_are_absent_without_record_types():
    [handler] = Server("s", tools=[create_echo_tool(list[dict[str, int]])])._core.catalog.local
    assert handler.item_sizes is None


class NumericRow(BaseModel):
    id: int
    name: int


@pytest.mark.parametrize(
    ("annotation", "argument", "expected"),
    [
        (str, 1, "1"),
        (str | None, 10**30, str(10**30)),
        (Annotated[str, Field(pattern="^[0-9]{5}$")], 12345, "12345"),
        (dict[str, list[str]], {"a": [1]}, {"a": ["1"]}),
        (Row, {"id": 1, "name": 2}, Row(id=1, name="2")),
        (str | list[str], [1], ["1"]),
        (str | int, 1.0, 1),
        (str | float, 1, 1.0),
        (Row | NumericRow, {"id": "1", "name": 2}, NumericRow(id=1, name=2)),
        (Any, 1, 1),
    ],
)
async def test_number_is_coerced_to_str(annotation, argument, expected):
    assert get_text(await call_definition(create_echo_tool(annotation), value=argument)) == repr(expected)


@pytest.mark.parametrize(("annotation", "argument"), [(str, True), (list[str], [False]), (StrictStr, 1), (str, None)])
async def test_other_values_are_not_coerced_to_str(annotation, argument):
    assert "valid string" in get_text(await call_definition(create_echo_tool(annotation), value=argument))


@pytest.mark.parametrize(
    ("annotation", "argument", "path"),
    [(str, 19.90, "value"), (list[str], [1, 1e3], "value.1"), (str | list[str], [1.5], "value.list[str].0")],
)
async def test_float_is_not_coerced_to_str(annotation, argument, path):
    text = get_text(await call_definition(create_echo_tool(annotation), value=argument))
    assert f"{path}: Input should be a valid string; send the number as a string" in text


@tool
def declare_ignored(wait_for_previous: bool = False, trace_id: str = "") -> str:
    return f"{wait_for_previous} {trace_id}"


async def test_wait_for_previous_is_dropped_unless_declared():
    assert get_text(await call_definition(create_echo_tool(int), value=1, wait_for_previous=True)) == "1"
    assert get_text(await call_definition(declare_ignored, wait_for_previous=True)) == "True "


async def test_server_ignores_arguments_for_every_tool():
    server = Server("s", tools=[create_echo_tool(int), declare_ignored], ignore_arguments=["trace_id"])
    await server.add(tool(lambda: "added", name="added", ignore_arguments=["own"]))
    assert get_text(await call_tool(server, value=1, trace_id="a")) == "1"
    assert get_text(await call_tool(server, "added", trace_id="a", own=1)) == "added"
    assert get_text(await call_tool(server, "declare_ignored", trace_id="a")) == "False a"
    assert "own: Unknown argument" in get_text(await call_tool(server, value=1, own=1))
    assert "additionalProperties" not in (await list_tool(declare_ignored, ignore_arguments=["a"]))["inputSchema"]


async def test_gateway_ignores_arguments_for_upstream_tools():
    async with serve_app(Server("upstream", tools=[create_echo_tool(int), declare_ignored])) as origin:
        upstream = Upstream("up", url=f"{origin}/mcp")
        async with Server("gateway", upstreams=[upstream], ignore_arguments=["trace_id"]) as gateway:
            ignored_arguments = {"trace_id": "a", "wait_for_previous": True}
            assert get_text(await call_tool(gateway, "up_work", value=1, **ignored_arguments)) == "1"
            assert get_text(await call_tool(gateway, "up_declare_ignored", **ignored_arguments)) == "True a"
            assert "other: Unknown argument" in get_text(await call_tool(gateway, "up_work", value=1, other=1))


class Pair(NamedTuple):
    name: str
    count: int


@pytest.mark.parametrize(
    ("annotation", "expected_items"),
    [
        (tuple[int, int], {"type": "integer"}),
        (tuple[int, ...], {"type": "integer"}),
        (tuple[str, int], {"anyOf": [{"type": "string"}, {"type": "integer"}]}),
        (Pair, {"anyOf": [{"type": "string"}, {"type": "integer"}]}),
        (tuple[str, Any], {}),
        (tuple[()], {}),
    ],
)
async def test_tuple_schema_has_items(annotation, expected_items):
    @tool
    def work(value: annotation) -> annotation: ...

    tool_entry = await list_tool(work)
    assert tool_entry["inputSchema"]["properties"]["value"]["items"] == expected_items
    assert tool_entry["outputSchema"]["properties"]["result"]["items"] == expected_items
