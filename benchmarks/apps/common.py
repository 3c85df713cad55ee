"""Handlers shared by all benchmarked servers, so that these differ only in the framework."""

from inspect import Parameter, Signature

from pydantic import BaseModel

URL = "http://127.0.0.1/mcp"
TOOL_COUNT = 50
GRAPH_SIZES = (20, 200)


class Note(BaseModel):
    owner: str
    text: str
    length: int


def create_filler_tools(count):
    for index in range(count):

        async def search_notes(query: str, limit: int = 10) -> Note:
            """Search the notes for a phrase."""
            return Note(owner="", text=query, length=limit)

        search_notes.__name__ = f"search_{index}"
        yield search_notes


def in_thread(text: str) -> str:
    return f"Done: {text}"


async def measure(text: str) -> str:
    return f"Length {len(text)}"


async def rows(count: int) -> list[Note]:
    return [Note(owner="o", text="A row", length=index) for index in range(count)]


async def about() -> str:
    return "A static page"


async def page(name: str) -> str:
    return f"The page {name}"


async def summarise(topic: str) -> str:
    return f"Summarise {topic}"


PLAIN_TOOLS = (in_thread, measure, rows)


def create_graph_tools(declare_dependency):
    """A chain and a fan of dependencies, for frameworks that read them from signatures.

    `declare_dependency(function)` returns the annotation and default of a parameter that depends on `function`.
    """

    def create_sum_function(name, dependencies, start, format_result=int):
        async def add(**values):
            return format_result(start + sum(values.values()))

        parameters = [
            Parameter(f"v{index}", Parameter.KEYWORD_ONLY, **declare_dependency(dependency))
            for index, dependency in enumerate(dependencies)
        ]
        add.__name__ = add.__qualname__ = name
        add.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters} | {
            "return": type(format_result(0))
        }
        add.__signature__ = Signature(parameters, return_annotation=type(format_result(0)))
        return add

    for size in GRAPH_SIZES:
        chain_tail = []
        for index in range(size):
            chain_tail = [create_sum_function(f"link_{size}_{index}", chain_tail, 1)]
        yield create_sum_function(f"chain_{size}", chain_tail, 0, "Sum {}".format)
        yield create_sum_function(
            f"fan_{size}",
            [create_sum_function(f"leaf_{size}_{index}", [], 1) for index in range(size)],
            0,
            "Sum {}".format,
        )
