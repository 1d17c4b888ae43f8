"""What a launch would compile, as bytes for another process. This leans on Triton's private parts."""

import contextlib
import functools
import gc
import inspect
import io
import json
import pickle
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import DependenciesFinder, JITFunction

from tiletune.autotune.values.mappings import digest


class _Identity(DependenciesFinder):
    """What Triton's cache key covers. In 3.6 the key itself depends on which kernel was hashed first."""

    def __init__(self, function: Any, callers: tuple[int, ...] = ()) -> None:
        nonlocals = inspect.getclosurevars(function.fn).nonlocals
        super().__init__(function.__name__, function.__globals__, nonlocals, function.src)
        self._callers = (*callers, id(function))
        self.visit(function.parse())
        used = ((name, value) for (name, _), (value, _) in self.used_global_vals.items())
        self.text = digest(self.ret, *(f"{name}={v!r}" for name, v in used if isinstance(v, tl.constexpr)))

    def _update_hash(self, func: Any) -> None:
        text = "again" if id(func) in self._callers else _Identity(func, self._callers).text
        self.hasher.update(f"{text}{getattr(func, 'noinline', False)}".encode())


@functools.cache
def _identity(function: Any) -> str:
    return _Identity(function).text


@functools.cache
def _find(module: str, name: str, identity: str) -> Any:
    with contextlib.suppress(ImportError):
        __import__(module)
    bound = getattr(sys.modules.get(module), name, None)
    if isinstance(bound, JITFunction) and _identity(bound) == identity:
        return bound
    # A function under another decorator, or made inside a function, has no name to be found by.
    named = (f for f in gc.get_objects() if issubclass(type(f), JITFunction) and f.__name__ == name)
    return next((f for f in named if _identity(f) == identity), None)


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> tuple[str, str, str, str] | None:
        if not isinstance(obj, JITFunction):
            return None
        return obj.__module__, obj.__name__, _identity(obj), obj.cache_key


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        *place, key = pid
        if (function := _find(*place)) is None:
            raise LookupError(place)
        function.hash = key  # so that the asker finds the result
        return function


def collect(launch: Callable[[], Any]) -> list[bytes]:
    jobs: list[bytes] = []
    run = JITFunction.run

    def note(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        options = json.loads(compile["specialization_data"])["options"]
        target = triton.runtime.driver.active.get_current_target()
        job = (
            fn.jit_function,
            compile["signature"],
            compile["constants"],
            compile["configs"][0],
            options,
            target,
        )
        pickler = _Pickler(stream := io.BytesIO())
        pickler.fast = True  # no back-references, so equal jobs are equal bytes
        pickler.dump(job)
        jobs.append(stream.getvalue())
        return True

    def dry_run(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return run(function, *args, warmup=True, **kwargs)

    with (
        mock.patch.object(JITFunction, "run", dry_run),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note),
        contextlib.suppress(Exception),  # the trial meets the same error, and records it
    ):
        launch()
    return jobs


def build(job: bytes) -> None:
    try:
        function, signature, constants, attributes, options, target = _Unpickler(io.BytesIO(job)).load()
    except LookupError:
        return
    source = (GluonASTSource if function.is_gluon() else ASTSource)(
        function, signature, constants, attributes
    )
    kernel = triton.compile(source, target, {name: _tupled(value) for name, value in options.items()})
    with contextlib.suppress(Exception):  # Triton 3.6 also builds a C launcher for each signature
        triton.runtime.driver.active.launcher_cls(source, kernel.metadata)


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
