"""Every public name has a Google-style docstring that covers its parameters and its return value.

The package is read with Griffe and the site's extension, so these tests see the same docstrings and signatures as the
API reference.
"""

import inspect
import pkgutil
import re
from importlib import import_module

import griffe
import pytest

from tests.support import ROOT
from tests.test_package import PUBLIC_MODULES

EXTENSIONS = griffe.load_extensions(str(ROOT / "scripts/griffe_extension.py"))
PACKAGE = griffe.load("gatepost", search_paths=[ROOT], extensions=EXTENSIONS)
PUBLIC_NAMES = [f"{module}.{name}" for module in PUBLIC_MODULES for name in import_module(module).__all__]
PARAMETER_SECTIONS = {"parameters", "other parameters"}
NO_RESULT_ANNOTATIONS = {"None", "Never", "NoReturn"}


def resolve_alias(definition):
    return definition.final_target if definition.is_alias else definition


def parse_sections(definition):
    return definition.docstring.parse("google", warnings=False) if definition.docstring else []


def get_documented_names(definitions, section_kinds):
    """Return the names that have a description in a section of `section_kinds` in any of `definitions`."""
    return {
        entry.name.lstrip("*")
        for definition in definitions
        for section in parse_sections(definition)
        if section.kind.value in section_kinds
        for entry in section.value
        if entry.description
    }


def has_docstring(definition):
    return bool(definition.docstring and definition.docstring.value.strip())


def find_undocumented_parameters(function, documented_names):
    for parameter in function.parameters:
        # `Never` marks the parameters of a constructor that must not be called.
        if parameter.name not in {"self", "cls", *documented_names} and str(parameter.annotation) != "Never":
            yield f"parameter {parameter.name}"


def find_function_omissions(function):
    yield from find_undocumented_parameters(function, get_documented_names([function], PARAMETER_SECTIONS))
    has_result = function.returns is not None and str(function.returns) not in NO_RESULT_ANNOTATIONS
    if has_result and not any(section.kind.value in {"returns", "yields"} for section in parse_sections(function)):
        yield "Returns or Yields section"


def find_class_omissions(cls):
    members = {name: resolve_alias(member) for name, member in cls.all_members.items()}
    constructor = members.get("__init__")
    # Attributes and constructor parameters may be described in the docstring of the class, a base or `__init__`.
    owners = [cls, *cls.mro(), *([constructor] if constructor else [])]
    documented_names = get_documented_names(owners, PARAMETER_SECTIONS | {"attributes"})
    documented_names |= {name for name, member in members.items() if member.is_attribute and has_docstring(member)}
    if constructor:
        yield from find_undocumented_parameters(constructor, documented_names)
    for name, member in members.items():
        if name.startswith(("_", "gatepost_")):  # `gatepost_*` attributes are internal markers
            continue
        if not (member.is_attribute and name in documented_names):
            yield from (f"{name}: {omission}" for omission in find_omissions(member))


def find_omissions(definition):
    """Yield a description of each missing part of the documentation of `definition`."""
    if not has_docstring(definition):
        yield "docstring"
    if definition.is_function:
        yield from find_function_omissions(definition)
    elif definition.is_class:
        yield from find_class_omissions(definition)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_name_is_fully_documented(name):
    definition = resolve_alias(PACKAGE[name.removeprefix("gatepost.")])
    omissions = list(find_omissions(definition))
    assert not omissions, f"{name} lacks: {'; '.join(omissions)}"


@pytest.mark.parametrize("name", ["Upstream", "ClientCredentials", "TokenExchange"])
def test_pydantic_dataclass_signature_matches_runtime_signature(name):
    _, *parameters = PACKAGE[f"gateway.{name}"].all_members["__init__"].parameters
    expected_parameters = inspect.signature(pkgutil.resolve_name(f"gatepost.gateway.{name}")).parameters.values()
    assert [(parameter.name, parameter.kind.name.upper(), parameter.required) for parameter in parameters] == [
        (parameter.name, parameter.kind.name, parameter.default is parameter.empty) for parameter in expected_parameters
    ]


@pytest.mark.parametrize("name", ["provider", "lifespan"])
def test_provider_decorator_is_documented_as_function(name):
    assert PACKAGE[name].is_function
    assert [parameter.name for parameter in PACKAGE[name].overloads[0].parameters] == ["resolver", "name"]


def find_annotations(definition):
    """Yield the annotations of `definition`, of its constructor and of its public members."""
    if definition.is_function:
        for function in definition.overloads or [definition]:
            yield function.returns
            yield from (parameter.annotation for parameter in function.parameters)
    elif definition.is_attribute:
        yield definition.annotation
    else:
        for name, member in definition.all_members.items():
            is_internal = name.startswith("_") or (member.docstring and "Internal" in member.docstring.value)
            if name == "__init__" or not is_internal:
                yield from find_annotations(resolve_alias(member))


def find_type_names(module):
    """Yield the names of the classes and type aliases that `module` and its submodules define."""
    for name, member in module.members.items():
        if member.is_alias:
            continue
        if member.is_module:
            yield from find_type_names(member)
        elif name.lstrip("_")[:1].isupper():
            yield name


def test_api_reference_describes_every_gatepost_type_in_signatures():
    page = (ROOT / "docs/api.md").read_text()
    entry_paths = re.findall(r"^::: (.*)", page, re.MULTILINE)
    type_section = page.partition("## Other types in signatures")[2]
    described_names = {path.rpartition(".")[2] for path in entry_paths} | set(re.findall(r"`(\w+)", type_section))
    displayed_names = {
        name
        for path in entry_paths
        for annotation in find_annotations(resolve_alias(PACKAGE.modules_collection[path]))
        for name in re.findall(r"\w+", str(annotation))
    }
    undescribed_names = (displayed_names & set(find_type_names(PACKAGE))) - described_names
    assert not undescribed_names


@pytest.mark.parametrize(
    ("source", "expected_omissions"),
    [
        ("def f(a) -> int: ...", ["docstring", "parameter a", "Returns or Yields section"]),
        ('def f(a, *b) -> None:\n """F.\n\n Args:\n     *b: B.\n """', ["parameter a"]),
        ('def f() -> int:\n """F.\n\n Returns:\n     One.\n """', []),
        ('class f:\n """F."""\n def __init__(self, a): self.b = a', ["parameter a", "b: docstring"]),
        ('class f:\n """F.\n\n Args:\n     a: A.\n """\n def __init__(self, a): self.a = a', []),
    ],
)
def test_omission_check_reports_missing_parts(source, expected_omissions):
    with griffe.temporary_visited_module(source) as module:
        assert list(find_omissions(module["f"])) == expected_omissions
