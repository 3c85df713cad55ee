"""Formatting pydantic's validation errors for a client or an operator."""

from pydantic import ValidationError

MAX_PROBLEMS = 20
MAX_FORMATTED_ERRORS = 5000


def get_validation_errors(error: ValidationError) -> list[tuple[str, str]]:
    """Return the dotted path and the message of each error, without its input. The root's path is empty."""
    if (error_count := error.error_count()) > MAX_FORMATTED_ERRORS:  # `errors()` returns all of them or none
        return [("", f"{error_count} validation errors, which is too many to list")]
    entries = error.errors(include_url=False, include_input=False, include_context=False)
    return [(".".join(str(step)[:100] for step in entry["loc"]), entry["msg"]) for entry in entries]


def format_validation_errors(error: ValidationError) -> list[str]:
    """Return `path: message` for each error."""
    return [f"{path or 'value'}: {message}" for path, message in get_validation_errors(error)]


def join_problems(problems: list[str], omitted_count: int = 0) -> str:
    """Join the first `MAX_PROBLEMS` problems. `omitted_count` is the number of further ones not in `problems`."""
    omitted_count += max(0, len(problems) - MAX_PROBLEMS)
    return "; ".join(problems[:MAX_PROBLEMS] + ([f"and {omitted_count} more"] if omitted_count else []))


def summarize_validation_error(error: ValidationError) -> str:
    return join_problems(format_validation_errors(error))
