"""A tunable under torch.compile. Its knobs are constants of a graph, which serves all sizes that get them.

Fixing the sizes instead would compile for each shape, and end a `fullgraph` model at torch's limit of eight.
Only Dynamo imports this, as it traces a call.
"""

import functools
import threading
from typing import Any

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves, tree_map_only

from tiletune.autotune.declare.tunable import by_number
from tiletune.autotune.lookup.memo import MAX_ENTRIES
from tiletune.autotune.values.errors import TiletuneError

_latest = threading.local()


def knobs_for_graph(number: int, *call: Any) -> dict[str, Any]:
    """`call` holds the arguments of that tunable's `choose_seen`."""
    call = _with_only_integers_symbolic(call)
    comptime(_note_call)
    return dict(_choose_and_guard(guard_scalar(number)))


def _with_only_integers_symbolic(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple([_with_only_integers_symbolic(item) for item in value])
    return guard_scalar(value) if isinstance(value, (bool, float)) else value


def _note_call(context: ComptimeContext) -> None:
    traced = context.get_local("call").as_proxy()
    _latest.call = tree_map_only(torch.fx.Proxy, lambda proxy: proxy.node.meta["example_value"], traced)


@torch.compiler.assume_constant_result
def _choose_and_guard(number: int) -> tuple[Any, ...]:
    """Runs outside the graph, and makes the graph depend on getting the same knobs for its sizes."""
    call = tree_map_only(torch.SymInt, _fixed_unless_readable, vars(_latest).pop("call"))
    kernel = by_number[number]
    config = kernel.choose_seen(*tree_map_only(torch.SymInt, lambda size: size.node.hint, call))
    sizes = [leaf for leaf in tree_leaves(call) if isinstance(leaf, torch.SymInt)]
    sources = {symbol: source for size in sizes for symbol, source in _sources(size).items()}
    formulas = tree_map_only(torch.SymInt, lambda size: _Formula(size.node.expr), call)

    @functools.lru_cache(MAX_ENTRIES)
    def call_with(*values: int) -> Any:
        known = dict(zip(sources, values, strict=True))
        return tree_map_only(_Formula, lambda formula: int(formula.expression.xreplace(known)), formulas)

    def has_the_same_knobs(*values: int) -> bool:
        try:
            return kernel.choose_seen(*call_with(*values)) == config
        except (TiletuneError, ArithmeticError):  # compiling again raises it where the caller can see it
            return False

    def add_guard(builder: Any, _: Any) -> None:
        code = f"has_the_same_knobs({', '.join(source.name for source in sources.values())})"
        names = _get_closure_vars() | {"has_the_same_knobs": has_the_same_knobs}
        builder.add_python_lambda_leaf_guard_to_root([code], [f"{kernel.schema.name} runs {config}"], names)

    if sources:
        install_guard(GlobalStateSource().make_guard(add_guard))
    return tuple(config.items())


class _Formula:
    def __init__(self, expression: Any) -> None:
        self.expression = expression


def _sources(size: Any) -> dict[Any, Any]:
    """For each symbol in it, where a guard can read its value, or None."""
    known = size.node.shape_env.var_to_sources
    return {
        symbol: next((source for source in known.get(symbol, ()) if not source.is_ephemeral()), None)
        for symbol in size.node.expr.free_symbols
    }


def _fixed_unless_readable(size: Any) -> Any:
    sources = _sources(size)
    return size if sources and None not in sources.values() and size.node.has_hint() else guard_scalar(size)
