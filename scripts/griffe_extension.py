"""A Griffe extension that shows the API as a caller uses it. It changes only Griffe's model, never the package."""

import ast
import re
from dataclasses import fields, replace
from pathlib import Path

import griffe

API_PAGE = Path(__file__).parent.parent / "docs/api.md"
ENTRY_NAMES = set(re.findall(r"^::: .*\.(\w+)$", API_PAGE.read_text(), re.MULTILINE))

UNEXPORTED_CLASSES = [
    "providers.client_channel.ElicitationResponse",
    "providers.request.ClientDescription",
    "dispatch.errors.ErrorDetails",
    "storage.store.Store",
]
"""Listed in a synthetic module `unexported`, so that their anchors contain no internal module path."""

DECORATOR_CLASSES = {"provider": "_ProviderDecorator", "lifespan": "_LifespanDecorator"}

DECORATOR_TYPE = "Callable[[Resolver[Deferred[T] | T]], Provider[T]]"
REPLACEMENTS = {
    "UpstreamLike": ("gateway", "Upstream"),
    "InstanceOf[Credentials]": ("gateway", "ClientCredentials | TokenExchange"),
    "Field(default_factory=dict)": ("gateway", "{}"),
    "_HasIdentity": ("providers.context", "Context"),
    **dict.fromkeys(DECORATOR_CLASSES.values(), ("providers.definition", DECORATOR_TYPE)),
}
"""Maps an expression to the module in which its replacement is resolved, and the source of that replacement."""


class PublicSignatures(griffe.Extension):
    def on_class_instance(self, *, cls, **kwargs):
        """Make Griffe generate `__init__` for a pydantic dataclass, as it does for a standard one."""
        for decorator in cls.decorators:
            if decorator.callable_path == "pydantic.dataclasses.dataclass":
                decorator.value.function = griffe.ExprName("dataclass", parent="dataclasses")

    def on_package(self, *, pkg, **kwargs):
        if pkg.name != "gatepost":
            return
        griffe.DataclassesExtension().on_package(pkg=pkg)  # by default it runs later, too late for `rewrite_signatures`
        convert_decorators_to_functions(pkg["providers.definition"])
        rewrite_signatures(pkg)
        module = griffe.Module("unexported", filepath=pkg.filepath)
        pkg.modules_collection.set_member(module.name, module)
        for path in UNEXPORTED_CLASSES:
            module.set_member(pkg[path].name, griffe.Alias(pkg[path].name, pkg[path]))


def convert_decorators_to_functions(module):
    """Replace each callable instance in `DECORATOR_CLASSES` with a function that has the signatures of `__call__`."""
    for name, class_name in DECORATOR_CLASSES.items():
        method = module[class_name]["__call__"]
        function = convert_method_to_function(method, name, module)
        function.overloads = [convert_method_to_function(overload, name, module) for overload in method.overloads]
        function.docstring = griffe.Docstring(
            module[name].docstring.value, parent=function, parser=module[name].docstring.parser
        )
        module.set_member(name, function)


def convert_method_to_function(method, name, module):
    parameters = griffe.Parameters(*list(method.parameters)[1:])
    return griffe.Function(name, parameters=parameters, returns=method.returns, parent=module)


def rewrite_signatures(definition):
    """Apply `rewrite_expression` to the signatures of `definition` and of all its members."""
    package = definition.package
    if definition.is_function:
        for function in (definition, *(definition.overloads or ())):
            function.returns = rewrite_expression(function.returns, package)
            for parameter in function.parameters:
                parameter.annotation = rewrite_expression(parameter.annotation, package)
                if str(parameter.default) in REPLACEMENTS:
                    parameter.default = rewrite_expression(parameter.default, package)
    elif definition.is_attribute:
        definition.annotation = rewrite_expression(definition.annotation, package)
    for member in definition.members.values():
        if not member.is_alias:
            rewrite_signatures(member)


def rewrite_expression(expression, package):
    """Return `expression` with `REPLACEMENTS` applied, type aliases expanded and `Annotated` metadata removed."""
    if isinstance(expression, list):
        return [rewrite_expression(element, package) for element in expression]
    if not isinstance(expression, griffe.Expr):
        return expression
    if str(expression) in REPLACEMENTS:
        module_path, source = REPLACEMENTS[str(expression)]
        replacement = griffe.get_expression(ast.parse(source, mode="eval").body, package[module_path])
        return rewrite_expression(replacement, package)
    if isinstance(expression, griffe.ExprName):
        return rewrite_name(expression, package)
    if isinstance(expression, griffe.ExprAttribute):
        return expression
    if isinstance(expression, griffe.ExprSubscript) and expression.canonical_path == "typing.Annotated":
        return rewrite_expression(expression.slice.elements[0], package)
    children = {field.name: getattr(expression, field.name) for field in fields(expression)}
    return replace(expression, **{name: rewrite_expression(child, package) for name, child in children.items()})


def rewrite_name(name, package):
    """Expand a type alias. Return other names without an entry as text, since a tooltip would show their module."""
    if name.is_type_parameter:
        return name.name
    if not name.canonical_path.startswith(f"{package.name}.") or name.name in ENTRY_NAMES:
        return name
    try:
        definition = package.modules_collection[name.canonical_path]
    except KeyError:
        return name.name
    if (definition.is_type_alias or definition.is_attribute) and not definition.type_parameters:
        return rewrite_expression(definition.value, package)
    return name.name
