"""Spares Triton's interpreter two pieces of work that change no result, and take over half of its time.

Only the tests' own process is changed: the programs that they start run the interpreter as users have it.
"""

import dataclasses
import functools
import inspect

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def _a_builtin_of(namespace):
    return next(name for name, member in inspect.getmembers(namespace) if tl.core.is_builtin(member))


def skip_idle_work():
    patch = interpreter._patch_builtin

    def patch_unless_patched(namespace, *rest):
        # Every call of a device function searches all of `tl` again for builtins that are left to replace.
        if tl.core.is_builtin(getattr(namespace, _a_builtin_of(namespace))):
            patch(namespace, *rest)

    interpreter._patch_builtin = patch_unless_patched

    # Each integer sum and product is made again in 64 bits, for an assertion that only `debug` looks at.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
