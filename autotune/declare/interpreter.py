"""Repairs to Triton's interpreter, in a process that runs kernels in it."""

import dataclasses
from typing import Any

import triton
from triton.runtime import interpreter

from tiletune.autotune.declare import narrow_floats


def mend() -> None:
    """These lean on Triton's private parts, so they are only for a release that they were tested on."""
    narrow_floats.mend()
    _patch_once_a_launch()
    # Outside debug mode it still works out its overflow checks, and then drops them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    if triton.__version__.startswith(("3.6.", "3.7.")):
        _allow_ranges()


def _allow_ranges() -> None:
    """Before Triton 3.8 the interpreter calls int() on a one-element array, which numpy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # type: ignore[attr-defined]

    interpreter._patch_lang_tensor = patch_and_mend


def _patch_once_a_launch() -> None:
    """It patches all of `triton.language` at every call of a device function, which is slow."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        try:
            return launch(*args, **kwargs)
        finally:
            patched.clear()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
