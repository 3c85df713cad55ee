"""Results conform to their output schema, and bytes and lone surrogates are serializable."""

import asyncio
import base64
import json
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import types
from pydantic import AwareDatetime, BaseModel, Field, WithJsonSchema

from gatepost import Context, Server, prompt, resource, tool
from tests.handler_support import call_definition, call_tool, create_constant_tool, list_tool
from tests.result_cases import (
    FILE_NAME,
    NONCONFORMING_RESULTS,
    PNG,
    PNG_BASE64,
    REPLACED_NAME,
    VALID_RESULTS,
    Attachment,
    Directory,
    UnvalidatedDefault,
    Upload,
)
from tests.support import TransactionLog, build_call_message, build_message, get_text


@pytest.mark.parametrize(("annotation", "value", "expected"), VALID_RESULTS, ids=map(str, range(len(VALID_RESULTS))))
async def test_valid_result_conforms_to_output_schema(annotation, value, expected):
    definition = create_constant_tool(annotation, value)
    structured = (await call_definition(definition)).get("structuredContent")
    assert structured in ({"result": expected}, expected or ...)
    if annotation is not Any:
        jsonschema.validate(structured, (await list_tool(definition))["outputSchema"])


@pytest.mark.parametrize(("annotation", "value"), NONCONFORMING_RESULTS)
async def test_nonconforming_result_rolls_back(annotation, value):
    transaction_log, errors = TransactionLog(), []
    transaction = transaction_log.create_provider()

    @tool
    async def work(ctx: Context) -> annotation:
        await transaction.use(ctx)
        return value

    server = Server("s", tools=[work], providers=[transaction], on_error=lambda error, _: errors.append(error))
    assert get_text(await call_tool(server)) == "Tool execution failed"
    assert transaction_log.log == ["begin tx", "rollback tx"] and len(errors) == 1


async def test_conformance_error_names_path_and_fix(caplog):
    await call_definition(create_constant_tool(dict[str, float], {"mean": float("nan")}))
    assert "outputSchema: mean: " in caplog.text and "float | None" in caplog.text


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (datetime, {"type": "string"}),
        (AwareDatetime, {"type": "string", "format": "date-time"}),
        (date, {"type": "string", "format": "date"}),
        (UUID, {"type": "string", "format": "uuid"}),
        (bytes, {"type": "string", "contentEncoding": "base64"}),
        (Annotated[str, Field(pattern="^[a-z]+$")], {"type": "string", "pattern": "^[a-z]+$"}),
        (Annotated[str, Field(pattern="(?i)a")], {"type": "string"}),
    ],
)
async def test_output_schema_keeps_only_guaranteed_keywords(annotation, expected):
    schema = (await list_tool(create_constant_tool(list[annotation], [])))["outputSchema"]
    assert schema["properties"]["result"]["items"] == expected


async def test_result_classes_are_not_modified():
    await call_definition(create_constant_tool(Attachment, Attachment(name="a")))
    assert json.loads(Attachment(name="a", content=b"text").model_dump_json())["content"] == "text"


@pytest.mark.parametrize("annotation", [str, Any, Annotated[str, Field(min_length=1)], types.TextContent])
async def test_surrogate_in_text_is_replaced(annotation):
    value = types.TextContent(text=FILE_NAME) if annotation is types.TextContent else FILE_NAME
    assert get_text(await call_definition(create_constant_tool(annotation, value))) == REPLACED_NAME


async def test_call_tool_result_accepts_bytes_and_surrogates():
    value = types.CallToolResult(
        content=[types.TextContent(text=FILE_NAME)], structured_content={FILE_NAME: PNG}, _meta={FILE_NAME: 1}
    )
    result = await call_definition(create_constant_tool(types.CallToolResult, value))
    assert (get_text(result), result["structuredContent"]) == (REPLACED_NAME, {REPLACED_NAME: PNG_BASE64})
    assert result["_meta"][REPLACED_NAME] == 1


async def test_surrogates_are_replaced_in_resources_prompts_and_completions(revision):
    contents = types.TextResourceContents(uri="files://contents", text=FILE_NAME)
    values = {"text": FILE_NAME, "json": {FILE_NAME: PNG}, "contents": contents}
    read_file = resource("files://{name}", name="read_file")(lambda name: values[name])
    review = prompt(lambda name="": FILE_NAME, name="review", complete={"name": [FILE_NAME]})
    server = Server("s", resources=[read_file], prompts=[review])

    async def get_result(method, **params):
        return (await server.handle(build_message(method, params, revision)))["result"]

    texts = [(await get_result("resources/read", uri=f"files://{name}"))["contents"][0]["text"] for name in values]
    assert texts == [REPLACED_NAME, f'{{"{REPLACED_NAME}":"{PNG_BASE64}"}}', REPLACED_NAME]
    assert (await get_result("prompts/get", name="review"))["messages"][0]["content"]["text"] == REPLACED_NAME
    reference, argument = {"type": "ref/prompt", "name": "review"}, {"name": "name", "value": ""}
    completion = (await get_result("completion/complete", ref=reference, argument=argument))["completion"]
    assert completion["values"] == [REPLACED_NAME]


async def test_iterator_is_never_silently_truncated():
    class Page(BaseModel):
        items: Any
        name: str

    result = await call_definition(create_constant_tool(Any, {"names": iter(["a", FILE_NAME])}))
    assert result["structuredContent"] == {"names": ["a", REPLACED_NAME]}
    assert (await call_definition(create_constant_tool(Page, Page(items=iter([1]), name=FILE_NAME))))["isError"]


async def test_replacement_characters_are_ordinary_text():
    text = "\ufffd" * 3
    value = Attachment(name=text, details={text: iter([text])})
    result = await call_definition(create_constant_tool(Attachment, value))
    assert result["structuredContent"]["details"] == {text: [text]}


@pytest.mark.parametrize(
    ("text", "expected"), [("\ufffd" * 3, "\ufffd" * 3), (FILE_NAME, REPLACED_NAME)], ids=["text", "surrogate"]
)
async def test_nested_models_are_not_serialized_exponentially_often(text, expected):
    for _ in range(40):
        text = Attachment(name="a", details=text)
    assert expected in get_text(await call_definition(create_constant_tool(Attachment, text)))


EQUAL_KEYS = {FILE_NAME: 1, "caf\udce8": 2}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((annotation, EQUAL_KEYS) for annotation in (dict[str, int], dict[Path, int], dict[str, Any], Any)),
        (dict[str, int], {FILE_NAME: 1, REPLACED_NAME: 2}),
        (Any, [Directory(sizes=EQUAL_KEYS)]),
        (Attachment, Attachment(name="a", details=EQUAL_KEYS)),
        (Any, types.CallToolResult(content=[], structured_content=EQUAL_KEYS)),
    ],
)
async def test_keys_that_become_equal_fail_the_call(annotation, value, caplog):
    assert (await call_definition(create_constant_tool(annotation, value)))["isError"]
    assert "keys of a dict are equal" in caplog.text


async def test_call_tool_result_omits_fields_that_are_none():
    content = {"entry": None, "model": Attachment(name="a"), "dataclass": Upload(PNG, None)}
    result = await call_definition(
        create_constant_tool(Any, types.CallToolResult(content=[], structured_content=content))
    )
    expected = {"entry": None, "model": {"name": "a", "content": PNG_BASE64}, "dataclass": {"content": PNG_BASE64}}
    assert result["structuredContent"] == expected


async def test_conformance_error_names_unvalidated_defaults(caplog):
    await call_definition(create_constant_tool(UnvalidatedDefault, UnvalidatedDefault()))
    assert "outputSchema: name: " in caplog.text and "a default that violates" in caplog.text


class UntaggedAnd(BaseModel):
    all: bool
    terms: list[UntaggedAnd | UntaggedOr | float]


class UntaggedOr(BaseModel):
    operator: Literal["or"]
    terms: list[UntaggedAnd | UntaggedOr | float]


class DelegatedAnd(BaseModel):
    terms: list[DelegatedAnd | DelegatedOr | float] = Field(json_schema_extra={"contains": {}})
    all: bool


class DelegatedOr(BaseModel):
    terms: list[DelegatedAnd | DelegatedOr | float] = Field(json_schema_extra={"contains": {}})
    operator: Literal["or"]


class Conjunction(BaseModel):
    operator: Literal["and"]
    terms: list[Filter]


class Disjunction(BaseModel):
    operator: Literal["or"]
    terms: list[Filter]


class Threshold(BaseModel):
    operator: Literal["above"]
    value: float


type Filter = Annotated[Conjunction | Disjunction | Threshold, Field(discriminator="operator")]


@pytest.mark.parametrize("number", [1.5, float("nan")])
@pytest.mark.parametrize("model", [Disjunction, UntaggedOr, DelegatedOr])
async def test_recursive_union_is_not_checked_in_exponential_time(model, number):
    value = Threshold(operator="above", value=number) if model is Disjunction else number
    for _ in range(40):
        value = model(operator="or", terms=[value])
    assert (await call_definition(create_constant_tool(model, value)))["isError"] == (number != 1.5)


async def test_cyclic_result_fails():
    value = []
    value += [value, {"again": value}]
    assert (await call_definition(create_constant_tool(Any, value)))["isError"]


@given(st.binary(), st.text(st.characters(max_codepoint=0xD7FF) | st.sampled_from("\udc80\udcff😀")))
def test_any_bytes_and_text_are_serialized(content, text):
    result = asyncio.run(call_definition(create_constant_tool(Any, {text: [content]})))
    expected_key = text.replace("\udc80", "\ufffd").replace("\udcff", "\ufffd")
    assert result["structuredContent"] == {expected_key: [base64.b64encode(content).decode()]}


KEYS = st.sampled_from("ab")
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2, 1.5, "", "a", "ab"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(KEYS, values),
    max_leaves=3,
)
SCHEMAS = st.recursive(
    st.sampled_from(
        [
            *({"type": name} for name in ("null", "boolean", "integer", "number", "string")),
            {"type": "integer", "minimum": 0.5},
            {"type": "integer", "enum": [0, 1]},
            {"type": "boolean", "const": True},
            {"type": "number", "exclusiveMaximum": 2},
            {"type": "string", "minLength": 1, "pattern": "^a$"},
            {"enum": [1, "a", None]},
        ]
    ),
    lambda schemas: st.one_of(
        st.fixed_dictionaries({"anyOf": st.lists(schemas, min_size=1, max_size=2)}),
        st.fixed_dictionaries({"type": st.just("array"), "items": schemas}, optional={"maxItems": st.just(1)}),
        st.fixed_dictionaries(
            {"type": st.just("object")},
            optional={
                "properties": st.dictionaries(KEYS, schemas),
                "required": st.lists(KEYS, unique=True),
                "additionalProperties": st.booleans() | schemas,
            },
        ),
    ),
    max_leaves=3,
)


@given(SCHEMAS, st.lists(JSON_VALUES, min_size=10, max_size=10))
def test_conformance_check_agrees_with_jsonschema(schema, values):
    @tool
    async def work(value) -> list[Annotated[Any, WithJsonSchema(schema)]]:
        return [value]

    async def get_acceptance_results():
        server = Server("s", tools=[work], on_error=lambda *_: None)
        return [not (await call_tool(server, value=value))["isError"] for value in values]

    assert asyncio.run(get_acceptance_results()) == list(map(jsonschema.Draft202012Validator(schema).is_valid, values))


class FlatRow(BaseModel):
    count: int
    name: str
    is_active: bool
    weight: float


@pytest.mark.parametrize("field", FlatRow.model_fields)
@pytest.mark.parametrize("value", [None, "text", b"bytes", 1, 1.5, True, float("nan"), [], {}, ...], ids=repr)
async def test_mutated_flat_model_conforms_or_fails(field, value):
    @tool
    def get_row() -> FlatRow:
        row = FlatRow(count=1, name="a", is_active=True, weight=1)
        delattr(row, field) if value is ... else setattr(row, field, value)
        return row

    result = (await Server("s", tools=[get_row]).handle(build_call_message("get_row")))["result"]
    assert result["isError"] or FlatRow.model_validate_json(result["content"][0]["text"], strict=True)
