"""Inspecting a callable through decorators, partials, bound methods and `__call__`."""

import inspect
import sys
from annotationlib import Format, get_annotations
from collections.abc import Callable
from functools import partial, partialmethod
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace, WrapperDescriptorType
from typing import Any, get_type_hints

_MAX_LAYERS = 100


def get_layers(function: Any) -> list[Any]:
    """Return `function` and each callable that it delegates to, outermost first."""
    layers = [function]
    while len(layers) < _MAX_LAYERS:
        if isinstance(function, (partial, partialmethod)):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__partialmethod__"):
            function = function.__partialmethod__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif callable(function) and not isinstance(
            function, (FunctionType, BuiltinFunctionType, WrapperDescriptorType, type)
        ):
            function = type(function).__call__
        else:
            return layers
        layers.append(function)
    raise TypeError(f"{layers[0]!r} has a cycle of __wrapped__ attributes")


def is_async_callable(function: Any) -> bool:
    """Whether the outermost code that a call runs is `async def`. A sync wrapper of an async function is not."""
    while isinstance(function, (partial, partialmethod, MethodType, staticmethod, classmethod)):
        function = function.func if isinstance(function, (partial, partialmethod)) else function.__func__
    if (cls := type(function)) is FunctionType:
        return inspect.iscoroutinefunction(function)
    # The class decides, because a proxy with a sync `__call__` forwards the attributes of an async function.
    return inspect.iscoroutinefunction(cls) or inspect.iscoroutinefunction(cls.__call__)


def is_defined_in_class(function: Any) -> bool:
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    return bool(scope) and not scope.endswith("<locals>")


def takes_receiver(function: Any) -> bool:
    """Whether the first parameter is `self`, or is `cls` or unannotated in a function that a class defines."""
    target = get_layers(function)[-1]
    first_parameter = next(
        iter(inspect.signature(target, annotation_format=Format.FORWARDREF).parameters.values()), None
    )
    if first_parameter is None or first_parameter.name == "self":
        return first_parameter is not None
    return is_defined_in_class(target) and (
        first_parameter.name == "cls" or first_parameter.annotation is first_parameter.empty
    )


def get_unbound_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without bound parameters. Annotations are evaluated, and a missing one is `Any`."""
    layers = get_layers(function)
    # `inspect` keeps a partial's keywords as parameters, but a client must not override them.
    bound_names = {name for layer in layers if isinstance(layer, (partial, partialmethod)) for name in layer.keywords}
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name not in bound_names]
    annotations = {parameter.name: parameter.annotation for parameter in parameters}
    annotations["return"] = signature.return_annotation
    hints = _evaluate_annotations(annotations | _get_wrapper_annotations(annotations, layers), layers[-1])
    return signature.replace(
        parameters=[parameter.replace(annotation=hints[parameter.name]) for parameter in parameters],
        return_annotation=hints["return"],
    )


def _get_wrapper_annotations(annotations: dict[str, Any], layers: list[Any]) -> dict[str, Any]:
    """Return decorators' changes to `__annotations__`, which `inspect.signature` ignores. `__signature__` wins."""
    overrides: dict[str, Any] = {}
    wrappers = [
        layer
        for layer in layers
        if inspect.isfunction(layer) and hasattr(vars(layer).get("__wrapped__"), "__annotate__")
    ]
    if wrappers and inspect.isfunction(layers[-1]):
        declared, empty = get_annotations(layers[-1], format=Format.FORWARDREF), inspect.Parameter.empty
        names = [name for name, annotation in annotations.items() if annotation in (empty, declared.get(name))]
        for wrapper in reversed(wrappers):
            wrapper_annotations = get_annotations(wrapper, format=Format.FORWARDREF)
            overrides |= {
                name: wrapper_annotations[name]
                for name in names
                if name in wrapper_annotations and wrapper_annotations[name] != declared.get(name, empty)
            }
    return overrides


def _evaluate_annotations(annotations: dict[str, Any], target: Any) -> dict[str, Any]:
    if missing := [name for name, annotation in annotations.items() if annotation is inspect.Parameter.empty]:
        # A decorator's `__signature__` may omit annotations that the function has.
        declared = get_annotations(target, format=Format.FORWARDREF) if inspect.isfunction(target) else {}
        annotations |= {name: declared.get(name, Any) for name in missing}
    module = sys.modules.get(getattr(target, "__module__", ""))
    namespace = getattr(target, "__globals__", None) or getattr(module, "__dict__", {})
    annotated_object = SimpleNamespace(
        __annotations__=annotations, __type_params__=getattr(target, "__type_params__", ())
    )
    return get_type_hints(annotated_object, namespace, include_extras=True)
