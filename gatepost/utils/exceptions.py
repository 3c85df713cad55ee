"""Unwrapping exception groups, and confining errors such as `SystemExit` to the request that raised them."""


def convert_to_exception(error: BaseException, source: str) -> Exception:
    """Return `error` if it is an `Exception`, and otherwise a `RuntimeError` whose `__cause__` it is.

    `SystemExit` stops the event loop from any task that re-raises it, and skips a provider's `except Exception`.
    """
    if isinstance(error, Exception):
        return error
    converted = RuntimeError(f"{source} raised {error!r}")
    converted.__cause__ = error
    return converted


def is_coroutine_closing(error: BaseException) -> bool:
    """Whether `coroutine.close()` threw `error` into the frame that caught it, as opposed to a callee raising it."""
    return type(error) is GeneratorExit and (error.__traceback__ is None or error.__traceback__.tb_next is None)


def flatten_exception_group(error: BaseException) -> list[BaseException]:
    """Return the distinct exceptions inside `error`, through any nesting of exception groups."""
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    # Concurrent readers of a failed provider all raise the same object.
    return list({id(leaf): leaf for inner in error.exceptions for leaf in flatten_exception_group(inner)}.values())
