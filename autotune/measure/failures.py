"""The reason for a failed trial, short enough to read in a table."""

from triton import CompilationError

from tiletune.autotune.declare.loading import explain_error


def reason(error: BaseException) -> str:
    if not isinstance(error, CompilationError):
        return explain_error(error)
    # Triton wraps the cause once for each function on the way to it, with pages of source.
    line = ""
    while isinstance(error, CompilationError):
        if error.src and hasattr(error.node, "lineno"):
            line = error.src.splitlines()[error.node.lineno - 1].strip()
        if error.__cause__ is None:
            break
        error = error.__cause__
    message = getattr(error, "error_message", None) or f"{type(error).__name__}: {error}"
    return f"does not compile: {' '.join(message.split())[:400]}" + (f", at `{line[:120]}`" if line else "")
