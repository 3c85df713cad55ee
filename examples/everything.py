"""Every feature of the protocol, under the names that the official conformance suite calls.

gatepost serve examples/everything.py
"""

import asyncio
import base64
import io
import struct
import wave
import zlib
from typing import Annotated, Literal

from mcp import types
from mcp.server.mcpserver import Audio, Image
from mcp.server.subscriptions import PromptsListChanged, ResourceUpdated, ToolsListChanged
from pydantic import BaseModel, Field, WithJsonSchema, create_model

from gatepost import Context, Server, ToolError, prompt, resource, tool


def create_red_pixel_png() -> bytes:
    def encode_chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header, pixels = struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0), zlib.compress(b"\0\xff\0\0")
    return (
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR" + header) + encode_chunk(b"IDAT" + pixels) + encode_chunk(b"IEND")
    )


def create_silent_wav() -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as wav_writer:
        wav_writer.setparams((1, 2, 8000, 0, "NONE", ""))
        wav_writer.writeframes(bytes(160))
    return file.getvalue()


def embed_resource(uri: str, text: str, mime_type: str = "text/plain") -> types.EmbeddedResource:
    return types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, mime_type=mime_type, text=text))


# Content


@tool(title="Simple text", annotations=types.ToolAnnotations(read_only_hint=True))
def test_simple_text() -> str:
    """Return text."""
    return "This is a simple text response for testing."


@tool(icons=[types.Icon(src="data:image/png;base64," + base64.b64encode(create_red_pixel_png()).decode())])
def test_image_content() -> Image:
    """Return an image."""
    return Image(data=create_red_pixel_png(), format="png")


@tool
def test_audio_content() -> Audio:
    """Return audio."""
    return Audio(data=create_silent_wav(), format="wav")


@tool
def test_embedded_resource() -> types.EmbeddedResource:
    """Return a resource."""
    return embed_resource("test://embedded-resource", "An embedded resource.")


@tool
def test_multiple_content_types() -> list[str | Image | types.EmbeddedResource]:
    """Return several kinds of content."""
    return ["Three kinds:", test_image_content(), embed_resource("test://mixed", '{"value": 123}', "application/json")]


@tool
def test_error_handling() -> str:
    """Return a tool error."""
    raise ToolError("This tool always fails")


@tool
def test_mirrored_header(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    """Take an argument that a proxy can route by."""
    return region


# Progress and logs


@tool
async def test_tool_with_progress(ctx: Context) -> str:
    """Report progress."""
    for done in (0, 50, 100):
        await ctx.progress(done, 100)
        await asyncio.sleep(0.05)
    return "Done"


@tool
async def test_tool_with_logging(ctx: Context) -> str:
    """Send log messages."""
    for step in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await ctx.log("info", step)
        await asyncio.sleep(0.05)
    return "Done"


# Elicitation, sampling and roots


class Name(BaseModel):
    name: str


class Color(BaseModel):
    color: str


class Confirmation(BaseModel):
    ok: bool


class Contact(BaseModel):
    username: str = Field(description="What to call you")
    email: str = Field(description="Where to write to you")


class Defaults(BaseModel):
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


Option = Literal["option1", "option2", "option3"]
TITLED_OPTIONS = [{"const": f"value{number}", "title": f"Value {number}"} for number in (1, 2, 3)]
Choices = create_model(
    "Choices",
    untitledSingle=Option,
    titledSingle=Annotated[str, WithJsonSchema({"type": "string", "oneOf": TITLED_OPTIONS})],
    legacyEnum=Annotated[Literal["opt1", "opt2", "opt3"], Field(json_schema_extra={"enumNames": ["1", "2", "3"]})],
    untitledMulti=list[Option],
    titledMulti=Annotated[list[str], WithJsonSchema({"type": "array", "items": {"anyOf": TITLED_OPTIONS}})],
)


@tool
async def test_elicitation(message: str, ctx: Context) -> str:
    """Elicit contact details."""
    return f"User response: {await ctx.elicit(message, Contact)}"


@tool
async def test_elicitation_sep1034_defaults(ctx: Context) -> str:
    """Elicit a form that has default values."""
    return f"Elicitation completed: {await ctx.elicit('Check these', Defaults)}"


@tool
async def test_elicitation_sep1330_enums(ctx: Context) -> str:
    """Elicit a form with every kind of enum schema."""
    return f"Elicitation completed: {await ctx.elicit('Choose', Choices)}"


@tool
async def test_sampling(ctx: Context, prompt: str = "What is the capital of France?") -> str:
    """Request sampling from the client."""
    return f"LLM response: {(await ctx.sample(prompt, max_tokens=100, key='capital_question')).content}"


@tool
async def test_input_required_result_elicitation(ctx: Context) -> str:
    """Elicit a name."""
    response = await ctx.elicit("What is your name?", Name, key="user_name")
    return f"Hello, {response.data.name}!" if response.data else "Hello!"


@tool
async def test_input_required_result_list_roots(ctx: Context) -> str:
    """List the client's roots."""
    return ", ".join(str(root.uri) for root in await ctx.roots(key="client_roots"))


@tool
async def test_input_required_result_request_state(ctx: Context) -> str:
    """Elicit a confirmation."""
    return f"state-ok: {await ctx.elicit('Please confirm', Confirmation, key='confirm')}"


@tool
async def test_input_required_result_multiple_inputs(ctx: Context) -> list[str]:
    """Request elicitation, sampling and roots in one round trip."""
    return list(
        await asyncio.gather(
            test_input_required_result_elicitation(ctx), test_sampling(ctx), test_input_required_result_list_roots(ctx)
        )
    )


@tool
async def test_input_required_result_multi_round(ctx: Context) -> str:
    """Elicit two values in consecutive round trips."""
    name = await ctx.elicit("What is your name?", Name, key="step1")
    return f"{name} {await ctx.elicit('Which colour do you like?', Color, key='step2')}"


@tool
async def test_input_required_result_capabilities(ctx: Context) -> str:
    """Use elicitation if the client declares that capability, and sampling otherwise."""
    can_elicit = ctx.request.client is not None and "elicitation" in ctx.request.client.capabilities
    return await (test_input_required_result_elicitation if can_elicit else test_sampling)(ctx)


# Resources and subscriptions


@resource("test://static-text", cache_ttl=60)
def static_text() -> str:
    """Some text."""
    return "This is the content of the static text resource."


@resource("test://static-binary", mime_type="image/png")
def static_binary() -> bytes:
    """An image."""
    return create_red_pixel_png()


@resource("test://template/{id}/data", complete={"id": ["123", "456"]})
def template(id: str) -> dict[str, str | bool]:
    """Data for an id."""
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


@resource("test://watched-resource")
def watched() -> str:
    """A resource for subscription tests."""
    return "Watch this"


@tool
async def announce_changes(ctx: Context) -> str:
    """Publish tool list, prompt list and resource change notifications."""
    for event in (ToolsListChanged(), PromptsListChanged(), ResourceUpdated("test://watched-resource")):
        ctx.publish(event)
    return "Announced"


# Prompts


@prompt
def test_simple_prompt() -> str:
    """A prompt."""
    return "This is a simple prompt for testing."


@prompt(complete={"arg1": ["paris", "park", "party"]})
def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    """A prompt with arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@prompt
def test_prompt_with_embedded_resource(uri: Annotated[str, Field(alias="resourceUri")]):
    """A prompt with a resource."""
    return [embed_resource(uri, "An embedded resource."), "Summarise this."]


@prompt
def test_prompt_with_image():
    """A prompt with an image."""
    return [test_image_content(), "Describe this."]


@prompt
async def test_input_required_result_prompt(ctx: Context) -> str:
    """A prompt that elicits its context."""
    return str(await ctx.elicit("What is it about?", create_model("Topic", context=str), key="user_context"))


# The suite calls some of these by more than one name.
ALIASES = {
    "test_logging_tool": test_tool_with_logging,
    "test_missing_capability": test_sampling,
    "test_input_required_result_sampling": test_sampling,
    "test_streaming_elicitation": test_input_required_result_elicitation,
    "test_input_required_result_tampered_state": test_input_required_result_request_state,
    "test_trigger_tool_change": announce_changes,
    "test_trigger_prompt_change": announce_changes,
}


def find_definitions(kind: str) -> list:
    return [value for value in globals().values() if getattr(value, "kind", None) == kind]


server = Server(
    "everything",
    version="1.0.0",
    tools=find_definitions("tool") + [tool(original.function, name=name) for name, original in ALIASES.items()],
    resources=find_definitions("resource"),
    prompts=find_definitions("prompt"),
    subscriptions=True,
    cache_ttl=60,
)
