"""The work that needs a kernel's code but no device: describing, planning and compiling."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tiletune.autotune.declare.loading import declared_in, load
from tiletune.autotune.declare.space import SAMPLED_ABOVE, beside, candidates, combinations, sample, size_of
from tiletune.autotune.measure.case import users_code
from tiletune.autotune.measure.compiling import compile_job
from tiletune.autotune.measure.failures import reason
from tiletune.autotune.values.catalog import builtin_schemas, installed_targets
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Workload
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.work import LoadedKernel, PreparerCalls, SearchPlan


class Preparer(PreparerCalls):
    """Lives in a worker process."""

    def describe(self, target: str) -> LoadedKernel:
        kernel = load(target)
        builtin = builtin_schemas().get(kernel.schema.name)
        if builtin and builtin.target != kernel.schema.target:
            raise InputError(f"{target}: {builtin.name} is a built-in kernel's name; give tunable a name=")
        place, _, name = installed_targets().get(target, target).rpartition(":")
        # A kernel made by a factory is found again only by the name that it was asked for.
        if not builtin and declared_in(place).get(kernel.launch.__name__) is not kernel:
            home = f"{Path(place).resolve() if place.endswith('.py') else place}:{name}"
        else:
            home = kernel.schema.target
        schema = Schema.from_json(kernel.schema.to_json(), home)
        schema = dataclasses.replace(schema, complete=kernel.schema.complete)
        return LoadedKernel(schema, kernel.version, kernel.launch.__code__.co_filename)

    def targets_in(self, place: str) -> list[str]:
        return [f"{place}:{name}" for name in declared_in(place)]

    def plan(
        self, target: str, shape: Shape, device: Device, fixed: Mapping[str, Sequence[Any]], may_sample: bool
    ) -> SearchPlan:
        kernel = load(target)
        with users_code(kernel, "where, default or shortlist", shape):
            shortlist = kernel.shortlist(shape, device) if kernel.shortlist else None
            schema, space = kernel.schema, {**kernel.schema.space, **fixed}
            is_sample = may_sample and shortlist is None and size_of(schema.name, space) > SAMPLED_ABOVE
            configs = (
                sample(schema, shape, space) if is_sample else candidates(schema, shape, fixed, shortlist)
            )
            if shortlist is not None and not configs:  # the values asked for lie outside the shortlist
                configs = [kernel.complete(given, shape, device) for given in combinations(fixed)]
            default = kernel.complete({}, shape, device)
        with users_code(kernel, "rivals", shape):
            named = kernel.rivals(shape, device) if kernel.rivals else {}
            rivals = {name: kernel.complete(knobs, shape, device) for name, knobs in named.items()}
        configs += {c: None for c in rivals.values() if c.is_among(fixed) and c not in configs}
        ranked = shortlist is not None
        return SearchPlan(configs, ranked, default, is_sample, rivals, len(kernel.refinements))

    def refined(
        self,
        target: str,
        shape: Shape,
        device: Device,
        fixed: Mapping[str, Sequence[Any]],
        step: int,
        leader: Config,
    ) -> list[Config]:
        """The candidates of one of the kernel's refinements."""
        kernel = load(target)
        with users_code(kernel, "refinements", shape):
            changes = kernel.refinements[step](shape, device, leader)
            configs = dict.fromkeys(map(leader.replace, changes))
            return [c for c in configs if c.is_among(fixed) and kernel.schema.allows(c, shape)]

    def other_shapes(self, target: str, shape: Shape) -> list[Shape]:
        """Where else a winner for `shape` must be right."""
        kernel = load(target)
        with users_code(kernel, "also_check", shape):
            changes = kernel.also_check(shape) if kernel.also_check else ()
            others = dict.fromkeys(kernel.schema.parse({**shape, **change}) for change in changes)
        return [other for other in others if other != shape]

    def around(
        self, target: str, shape: Shape, fixed: Mapping[str, Sequence[Any]], known: Sequence[Config]
    ) -> list[Config]:
        """Of the `known` configurations and the neighbours of the first, those that the search may try."""
        kernel = load(target)
        space = {**kernel.schema.space, **fixed}
        inside = (
            config
            for config in (*known, *beside(space, known[0]))
            if config.keys() == space.keys() and all(config[knob] in space[knob] for knob in space)
        )
        with users_code(kernel, "where", shape):
            return [config for config in dict.fromkeys(inside) if kernel.schema.allows(config, shape)]

    def workload(self, target: str, shape: Shape) -> Workload:
        kernel = load(target)
        with users_code(kernel, "flops or bytes", shape):
            flops, moved = (
                float(kernel.of_shape(f, shape)) if f else None for f in (kernel.flops, kernel.bytes)
            )
        return Workload(flops=flops, bytes=moved)

    def complete(self, target: str, shape: Shape, device: Device, config: Config) -> Config:
        """A stored configuration for today's kernel, which may have gained or lost knobs."""
        kernel = load(target)
        return kernel.complete({k: v for k, v in config.items() if k in kernel.schema.space}, shape, device)

    def load(self, target: str) -> None:
        load(target)

    def run(self, target: str, work: Callable[[], Any]) -> Any:
        """For work that needs what a kernel imports."""
        load(target)
        return work()

    def compile(self, job: bytes) -> str | None:
        """Returns the reason, where the compiler refuses. The job's kernel must have been loaded."""
        try:
            compile_job(job)
        except Exception as error:
            return reason(error)
        return None
