"""Return annotations with values, shared by the in-process tests and those against the TypeScript clients."""

import dataclasses
import enum
import os
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Network
from math import inf, nan
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, StringConstraints, WithJsonSchema

PNG, PNG_BASE64 = b"\x89PNG\xff\xfe\xfb\xef", "iVBOR//+++8="
FILE_NAME, REPLACED_NAME = os.fsdecode(b"caf\xe9"), "caf\ufffd"
NAIVE, AWARE = datetime(2027, 1, 4, 12), datetime(2027, 1, 4, 12, tzinfo=UTC)
IDENTIFIER = "12345678-1234-4234-8234-123456789abc"


class Priority(enum.IntEnum):
    LOW = 1


class Row(BaseModel):
    count: int = Field(ge=0)
    state: Literal["open", "closed"] = "open"
    ratio: float = 0.5
    tags: list[str] = Field([], max_length=2)
    updated_at: pydantic.AwareDatetime | None = None


class Node(BaseModel):
    weight: float
    children: list[Node] = []


class Attachment(BaseModel):
    name: str
    content: bytes = PNG
    details: Any = None


class Directory(BaseModel):
    sizes: dict[str, int]


class OpenModel(BaseModel, extra="allow"): ...


class HexModel(BaseModel, ser_json_bytes="hex"):
    content: bytes


class NanConstant(BaseModel, ser_json_inf_nan="constants"):
    value: float | None


class NanString(BaseModel, ser_json_inf_nan="strings"):
    value: float


class Account(BaseModel):
    model_config = ConfigDict(extra="forbid")
    password: str = Field(exclude=True)
    created_at: datetime
    login_count: int = None

    @pydantic.field_serializer("created_at")
    def serialize_created_at(self, value):
        return value.year

    @pydantic.computed_field
    @property
    def avatar(self) -> bytes:
        return PNG


class Renamed(BaseModel):
    count: int

    @pydantic.model_serializer
    def serialize(self):
        return {"total": self.count}


class Label(BaseModel):
    count: int

    @pydantic.model_serializer
    def serialize(self):
        return f"#{self.count}"


class Sparse(BaseModel):
    count: int | None

    @pydantic.model_serializer(mode="wrap")
    def serialize(self, handler):
        return {name: value for name, value in handler(self).items() if value is not None}


class Flattened(BaseModel):
    row: Row
    prices: dict[str, Decimal]

    @pydantic.field_serializer("row", "prices")
    def serialize_field(self, value):
        return value.count if isinstance(value, Row) else list(value)


class UnvalidatedDefault(BaseModel):
    name: str = Field("", min_length=1)


class Timed(BaseModel, ser_json_temporal="seconds", ser_json_inf_nan="strings"):
    details: Any


class Duration(BaseModel, ser_json_timedelta="float"):
    details: Any


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


@dataclasses.dataclass
class Upload:
    content: bytes
    size: int = 0


class Entry(TypedDict):
    content: bytes


class Pair(NamedTuple):
    name: str
    count: int = 0


def create_mutated_row(**changes):
    row = Row(count=1)
    vars(row).update(changes)
    return row


def create_constrained_list_type(pattern, **constraints):
    return list[Annotated[str, StringConstraints(pattern=pattern, **constraints)]]


ATTACHMENT_JSON = {"name": "a", "content": PNG_BASE64, "details": None}

# The annotation, the returned value, and its JSON.
VALID_RESULTS = [
    (datetime, NAIVE, "2027-01-04T12:00:00"),
    (datetime, AWARE, "2027-01-04T12:00:00Z"),
    (pydantic.AwareDatetime, AWARE, "2027-01-04T12:00:00Z"),
    (pydantic.NaiveDatetime, NAIVE, "2027-01-04T12:00:00"),
    (pydantic.PastDatetime, datetime(1, 1, 1), "0001-01-01T00:00:00"),
    (time, time(12), "12:00:00"),
    (date, date(2027, 1, 4), "2027-01-04"),
    (timedelta, timedelta(seconds=-1.5), "-PT1.5S"),
    (ZoneInfo, ZoneInfo("UTC"), "UTC"),
    (float | None, nan, None),
    (list[float], [1.5, 2], [1.5, 2]),
    (Annotated[float, Field(multiple_of=0.1)], 0.3, 0.3),
    (Annotated[int, Field(lt=2**63)], 2**63 - 1, 2**63 - 1),
    (Decimal, Decimal("1E+3"), "1E+3"),
    (Annotated[Decimal, Field(max_digits=4, decimal_places=2, gt=0)], Decimal("1.10"), "1.10"),
    (Fraction, Fraction(1, 3), "1/3"),
    (complex, 1 + 2j, "1+2j"),
    (UUID, UUID(IDENTIFIER), IDENTIFIER),
    (pydantic.UUID4, UUID(IDENTIFIER), IDENTIFIER),
    (pydantic.HttpUrl, "https://example.com/a|b?c=[d]", "https://example.com/a|b?c=[d]"),
    (pydantic.PostgresDsn, "postgres://a:1,b:2/db", "postgres://a:1,b:2/db"),
    (Path, Path("/a"), "/a"),
    (pydantic.DirectoryPath, Path("/"), "/"),
    (IPv4Address, IPv4Address("192.0.2.1"), "192.0.2.1"),
    (IPv6Address, IPv6Address("fe80::1%eth0"), "fe80::1%eth0"),
    (IPv4Network, IPv4Network("192.0.2.0/24"), "192.0.2.0/24"),
    (IPv6Network, IPv6Network("2001:db8::/32"), "2001:db8::/32"),
    (IPv4Interface, IPv4Interface("192.0.2.1/24"), "192.0.2.1/24"),
    (pydantic.IPvAnyAddress, "::1", "::1"),
    (pydantic.ByteSize, "1KB", 1000),
    (re.Pattern, re.compile("(?P<a>b)"), "(?P<a>b)"),
    (Annotated[pydantic.SecretStr, Field(max_length=4)], "1234", "**********"),
    (pydantic.SecretBytes, PNG, "**********"),
    (set[pydantic.SecretStr], {"a", "b"}, ["**********"] * 2),
    (frozenset[int], frozenset({1}), [1]),
    (deque[int], deque([1]), [1]),
    (tuple[str, int], ("a", 1), ["a", 1]),
    (tuple[int, ...], (1, 2), [1, 2]),
    (tuple[()], (), []),
    (Pair, Pair("a"), ["a", 0]),
    (Counter[str], Counter("aa"), {"a": 2}),
    (OrderedDict[str, float], {"a": 1.5}, {"a": 1.5}),
    (defaultdict[str, list[int]], {"a": [1]}, {"a": [1]}),
    (dict[Priority, float | None], {Priority.LOW: None}, {"1": None}),
    (dict[UUID, datetime], {UUID(IDENTIFIER): NAIVE}, {IDENTIFIER: "2027-01-04T12:00:00"}),
    (dict[Annotated[str, Field(pattern="(?i)a")], int], {"A": 1}, {"A": 1}),
    (dict[Annotated[str, Field(pattern="^a$")], float | None], {"a": None}, {"a": None}),
    (Priority, Priority.LOW, 1),
    (pydantic.JsonValue, {"a": [None]}, {"a": [None]}),
    (pydantic.Json[list[int]], "[1]", [1]),
    (create_constrained_list_type(r"^[a-z0-9_-]{1,8}(?:\.json)?$"), ["a.json"], ["a.json"]),
    (create_constrained_list_type(r"(?i)^(?P<word>abc)\z"), ["ABC"], ["ABC"]),
    (create_constrained_list_type(r"^a\-b$"), ["a-b"], ["a-b"]),
    (create_constrained_list_type(r"^[[:alpha:]]$"), ["a"], ["a"]),
    (create_constrained_list_type(r"^\w\d$"), ["é٣"], ["é٣"]),
    (create_constrained_list_type(re.compile("^a$", re.IGNORECASE)), ["A"], ["A"]),
    (create_constrained_list_type("^[a-z]$", to_upper=True), ["a"], ["A"]),
    (Annotated[int, PlainSerializer(lambda value: f"#{value}")], 1, "#1"),
    (Account, Account(password="x", created_at=NAIVE), {"created_at": 2027, "login_count": None, "avatar": PNG_BASE64}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], Dog(), {"kind": "dog"}),
    (
        Row,
        Row.model_construct(count=1, updated_at=AWARE),
        {"count": 1, "state": "open", "ratio": 0.5, "tags": [], "updated_at": "2027-01-04T12:00:00Z"},
    ),
    (Node, Node(weight=1, children=[Node(weight=2)]), {"weight": 1, "children": [{"weight": 2, "children": []}]}),
    (NanConstant, NanConstant(value=nan), {"value": None}),
    (NanString, NanString(value=inf), {"value": "Infinity"}),
    (Any, [NanConstant(value=nan)], [{"value": None}]),
    (Renamed, Renamed(count=1), {"total": 1}),
    (list[Renamed], [Renamed(count=1)], [{"total": 1}]),
    (Label, Label(count=1), "#1"),
    (list[Sparse], [Sparse(count=None)], [{}]),
    (Flattened, Flattened(row=Row(count=1), prices={"a": 1}), {"row": 1, "prices": ["a"]}),
    (Duration, Duration(details=timedelta(minutes=1)), {"details": 60}),
    (list[Timed], [Timed(details=[timedelta(1), inf, PNG])], [{"details": [86400, "Infinity", PNG_BASE64]}]),
    (Any, [Timed(details=[timedelta(1), FILE_NAME])], [{"details": [86400, REPLACED_NAME]}]),
    # Bytes.
    (bytes, PNG, PNG_BASE64),
    (bytes, b"text", "dGV4dA=="),
    (Annotated[bytes, Field(max_length=8)], PNG, PNG_BASE64),
    (list[bytes | int | None], [PNG, 1, None], [PNG_BASE64, 1, None]),
    (list[bytes | str], [PNG, "a"], [PNG_BASE64, "a"]),
    (Sequence[bytes], (PNG,), [PNG_BASE64]),
    (Iterable[bytes], [PNG], [PNG_BASE64]),
    (Mapping[bytes, bytes], {PNG: PNG}, {PNG_BASE64: PNG_BASE64}),
    (dict[str, Any], {"a": [PNG]}, {"a": [PNG_BASE64]}),
    (Attachment, Attachment(name="a", details={"b": PNG}), ATTACHMENT_JSON | {"details": {"b": PNG_BASE64}}),
    (pydantic.SerializeAsAny[BaseModel], Attachment(name="a"), ATTACHMENT_JSON),
    (OpenModel, OpenModel(content=PNG), {"content": PNG_BASE64}),
    (Upload, Upload(PNG), {"content": PNG_BASE64, "size": 0}),
    (Entry, {"content": PNG}, {"content": PNG_BASE64}),
    (pydantic.Base64Bytes, PNG_BASE64, PNG_BASE64),
    (HexModel, HexModel(content=b"\xff"), {"content": "ff"}),
    (Any, PNG, PNG_BASE64),
    (Any, {PNG: (bytearray(PNG), {b"text"})}, {PNG_BASE64: [PNG_BASE64, ["dGV4dA=="]]}),
    (Any, [Attachment(name="a"), Upload(PNG)], [ATTACHMENT_JSON, {"content": PNG_BASE64, "size": 0}]),
    # Lone surrogates.
    (list[str], [FILE_NAME, "😀"], [REPLACED_NAME, "😀"]),
    (str | None, FILE_NAME, REPLACED_NAME),
    (list[Annotated[str, Field(max_length=4)]], [FILE_NAME], [REPLACED_NAME]),
    (Iterable[str], ["a", FILE_NAME], ["a", REPLACED_NAME]),
    (Path, Path(FILE_NAME), REPLACED_NAME),
    (dict[str, int], {FILE_NAME: 1}, {REPLACED_NAME: 1}),
    (dict[Path, int], {Path(FILE_NAME): 1}, {REPLACED_NAME: 1}),
    (dict[str, Any], {FILE_NAME: {FILE_NAME: FILE_NAME}}, {REPLACED_NAME: {REPLACED_NAME: REPLACED_NAME}}),
    (Directory, Directory(sizes={FILE_NAME: 1}), {"sizes": {REPLACED_NAME: 1}}),
    (
        Attachment,
        Attachment(name=FILE_NAME, details={FILE_NAME: 1}),
        ATTACHMENT_JSON | {"name": REPLACED_NAME, "details": {REPLACED_NAME: 1}},
    ),
    (Any, [Directory(sizes={FILE_NAME: 1}), Path(FILE_NAME)], [{"sizes": {REPLACED_NAME: 1}}, REPLACED_NAME]),
    (Any, {Path(FILE_NAME): 1}, {REPLACED_NAME: 1}),
    (list[str], ["\ufffd" * 3], ["\ufffd" * 3]),
    (Counter[str], Counter([FILE_NAME]), {REPLACED_NAME: 1}),
    (dict[str, int] | list[int], {FILE_NAME: 1}, {REPLACED_NAME: 1}),
    (dict[tuple[str, int], int], {(FILE_NAME, 2): 1}, {f"{REPLACED_NAME},2": 1}),
    (dict[str | bytes | None, int], {FILE_NAME: 1, PNG: 2}, {REPLACED_NAME: 1, PNG_BASE64: 2}),
    (Mapping[str, int], {FILE_NAME: 1}, {REPLACED_NAME: 1}),
    (dict[str | int, int], {FILE_NAME: 1}, {REPLACED_NAME: 1}),
    (dict[Annotated[str, pydantic.AfterValidator(str.lower)], int], {FILE_NAME: 1}, {REPLACED_NAME: 1}),
    (Any, Upload({FILE_NAME: 1}), {"content": {REPLACED_NAME: 1}, "size": 0}),
]

NONCONFORMING_RESULTS = [
    (float, nan),
    (float, inf),
    (dict[str, list[float]], {"a": [-inf]}),
    (pydantic.AwareDatetime, NAIVE),
    (Row, Row(count=1, ratio=nan)),
    (Row, Row.model_construct()),
    (Row, create_mutated_row(count=None)),
    (Row, create_mutated_row(count="1")),
    (Row, create_mutated_row(count=-1)),
    (Row, create_mutated_row(state="lost")),
    (Row, create_mutated_row(tags=["a", "b", "c"])),
    (list[Row], [create_mutated_row(updated_at=NAIVE)]),
    (Node, Node(weight=1, children=[Node(weight=nan)])),
    (Upload, Upload(PNG, None)),
    (UnvalidatedDefault, UnvalidatedDefault()),
    (Annotated[int, pydantic.AfterValidator(lambda value: None)], 1),
    (Annotated[int, WithJsonSchema({"type": "string"})], 1),
    (Annotated[int, Field(json_schema_extra={"not": {"const": 1}})], 1),
    (Annotated[datetime, Field(json_schema_extra={"format": "date-time"})], NAIVE),
    (list[Annotated[str, Field(json_schema_extra={"format": "date"})]], ["2027-02-30"]),
    (pydantic.SkipValidation[Literal[1, "a"]], 2),
]
