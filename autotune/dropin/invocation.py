"""One call of an autotuned kernel, which can be made with any of its configurations."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import triton

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.dropin import dispatch, options
from tiletune.autotune.dropin.naming import name_configs
from tiletune.autotune.values.mappings import Config


class Invocation:
    def __init__(self, tuner: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        self.positional = dict(zip(tuner.arg_names, args, strict=False))
        self.named = self.positional | kwargs
        self.device = (
            torch.device("cpu") if INTERPRETING else triton.runtime.driver.active.get_active_torch_device()
        )

    @functools.cached_property
    def configs(self) -> dict[Config, triton.Config]:
        """Those that pruning leaves, by the names that they are stored under."""
        self.tuner.nargs = self.positional
        pruned = options.pruned(self.tuner, self.kwargs)
        if not pruned:
            raise ValueError(f"pruning left {self.tuner.base_fn.__name__} with no configuration")
        if conflicts := {knob for config in pruned for knob in config.kwargs if knob in self.kwargs}:
            raise ValueError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))} are autotuned")
        return name_configs(pruned)

    def layers(self) -> Iterator[Any]:
        """What the tuner wraps: any heuristics, and last the jitted function."""
        layer = self.tuner.fn
        while not inspect.isfunction(layer):
            yield layer
            layer = layer.fn

    def passes_on(self, names: Collection[str]) -> bool:
        """Whether the jitted function gets these arguments just as the call gave them."""
        *wrappers, _ = self.layers()
        return all(name in self.named for name in names) and all(
            type(layer) is triton.runtime.Heuristics and layer.values.keys().isdisjoint(names)
            for layer in wrappers
        )

    def launch(self, config: Config) -> Any:
        return dispatch.launch(self.tuner, self.configs[config], self.positional, self.args, self.kwargs)

    def prepare(self, config: Config) -> None:
        """Runs the configuration's hook, which may set a descriptor's block shape for the compile."""
        self.tuner.nargs = self.positional
        if hook := self.configs[config].pre_hook:
            hook(self.named | self.configs[config].all_kwargs())

    def compile(self, config: Config) -> Any:
        knobs = self.configs[config].all_kwargs()
        return self.tuner.fn.run(*self.args, **self.kwargs | {"warmup": True}, **knobs)

    def zero(self, config: Config) -> None:
        """Applies `reset_to_zero`."""
        self.tuner.pre_hook(self.named | self.configs[config].all_kwargs(), reset_only=True)

    def launch_as_trial(self, config: Config, look: Callable[[], Any] = lambda: None) -> Any:
        """A launch between the tuner's hooks. Gives what `look` sees before the second one acts."""
        theirs = self.configs[config]
        knobs = theirs.all_kwargs()
        named = self.named | knobs
        self.tuner.nargs = self.positional
        if theirs.pre_hook:
            theirs.pre_hook(named)
        self.tuner.pre_hook(named)
        try:
            self.tuner.fn.run(*self.args, **self.kwargs, **knobs)
            seen = look()
        except BaseException as error:
            self.tuner.post_hook(named, exception=error)
            raise
        self.tuner.post_hook(named, exception=None)
        return seen

    def wait(self) -> None:
        """Raises if a kernel has spoilt the device."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
