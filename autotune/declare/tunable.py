"""`tunable`: how every kernel, built in or a user's, enters the tuner."""

import functools
import inspect
import itertools
import pkgutil
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from tiletune.autotune.declare import runtime
from tiletune.autotune.declare.baselines import BaselineFunction
from tiletune.autotune.declare.checks import (
    check_functions,
    check_launcher,
    check_options,
    check_refinements,
    check_version_prefix,
)
from tiletune.autotune.declare.infer import infer_schema
from tiletune.autotune.declare.signature import call_signature, signature_text
from tiletune.autotune.declare.space import closest_legal
from tiletune.autotune.declare.version import code_version
from tiletune.autotune.lookup import resolver
from tiletune.autotune.lookup.matching import Finding
from tiletune.autotune.lookup.memo import Memo
from tiletune.autotune.lookup.query import Query
from tiletune.autotune.values.answer import Answer
from tiletune.autotune.values.errors import InputError, NothingPassedError
from tiletune.autotune.values.evidence import is_fault
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.autotune.values.schema import Schema, Where

Knobs = Mapping[str, Any]
Tolerance = float | tuple[float, float] | Mapping[str, float] | None
Refinement = Callable[[Shape, Device, Config], Iterable[Knobs]]
_ORIGINS = {
    "config": "given by the caller",
    "default": "the default",
    "fallback": "the fastest that passed, since the default is on record as failing",
}


@dataclass(frozen=True)
class Explanation:
    """The configuration of a call, where it comes from, and the stored answer behind it, if any."""

    kernel: str
    shape: Shape | None
    config: Config
    source: Literal["config", "exact", "nearest", "default", "fallback"]
    answer: Answer | None = None

    def __str__(self) -> str:
        origin = _ORIGINS.get(self.source)
        if self.answer:
            kind = ("stale " if self.answer.stale else "") + (
                "shipped " if self.answer.winner.shipped else ""
            )
            origin = f"{self.source} {kind}winner, tuned on {self.answer.winner.study.shape}"
        return f"{self.kernel}: {self.config} ({origin})"


@dataclass(eq=False)
class Tunable:
    """A declared kernel. Calling it runs the launcher with the best configuration known."""

    launch: Callable[..., Any]
    schema: Schema
    inputs: Callable[..., Any]
    reference: Callable[..., Any]
    key: Callable[..., Mapping[str, Any]] | None = None
    default: Knobs | Callable[..., Knobs] | None = None
    tolerance: Tolerance | Callable[..., Tolerance] = None
    flops: Callable[..., float] | None = None
    bytes: Callable[..., float] | None = None
    baselines: Mapping[str, BaselineFunction] = field(default_factory=dict)
    shortlist: Callable[[Shape, Device], Iterable[Config]] | None = None
    served_by: str | None = None
    rivals: Callable[[Shape, Device], Mapping[str, Knobs]] | None = None
    refinements: Sequence[Refinement] = ()
    also_check: Callable[[Shape], Iterable[Mapping[str, Any]]] | None = None
    unpack: Callable[[Any], Any] | None = None
    release: str | None = None
    _chosen: Memo[Config] = field(default_factory=Memo, init=False, repr=False)

    def __post_init__(self) -> None:
        self._number = next(_numbers)
        by_number[self._number] = self
        self._positional = tuple(
            name
            for name, p in inspect.signature(self.launch).parameters.items()
            if p.kind is p.POSITIONAL_OR_KEYWORD or p.kind is p.POSITIONAL_ONLY
        )

    def __call__(self, *args: Any, config: Knobs | None = None, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.launch(*args, **kwargs, **self._choose_while_compiling(args, kwargs, config))
        return self.launch(*args, **kwargs, **self.choose(args, kwargs, config))

    def _choose_while_compiling(self, args: Sequence[Any], kwargs: Knobs, config: Knobs | None) -> Knobs:
        from tiletune.autotune.declare.graphs import knobs_for_graph  # it imports the compiler

        seen, given = self._seen(args, kwargs), None if config is None else tuple(config.items())
        return knobs_for_graph(self._number, seen, _device_of(args, kwargs), given)

    @functools.cached_property
    def version(self) -> str:
        served = [pkgutil.resolve_name(self.served_by)] if self.served_by else []
        checks = filter(None, (self.also_check, self.unpack))
        code = code_version(self.launch, self.inputs, self.reference, self.tolerance, *served, *checks)
        return f"{self.release}-{code}" if self.release else code

    def choose(self, args: Sequence[Any], kwargs: Knobs, config: Knobs | None = None) -> Config:
        """The configuration for these arguments: a dictionary hit after the first call like this one."""
        seen = self._seen(args, kwargs)
        try:
            memo_key = (seen, _device_of(args, kwargs), None if config is None else tuple(config.items()))
            return self._chosen[memo_key]
        except KeyError:
            return self._chosen.keep(memo_key, self.explain(args, kwargs, config).config)
        except (TypeError, AttributeError):  # a list in the key, or a `config` that explain() will refuse
            return self.explain(args, kwargs, config).config

    def choose_seen(
        self, seen: tuple[Any, ...], place: torch.device, given: tuple[Any, ...] | None
    ) -> Config:
        """`choose`, for a graph that has only what the call is matched by, and the items of its `config`."""
        memo_key = seen, place, given
        return self._chosen.get(memo_key) or self._chosen.keep(
            memo_key, self.explain_seen(seen, place, None if given is None else dict(given)).config
        )

    def explain(self, args: Sequence[Any], kwargs: Knobs, config: Knobs | None = None) -> Explanation:
        return self.explain_seen(self._seen(args, kwargs), _device_of(args, kwargs), config)

    def _seen(self, args: Sequence[Any], kwargs: Knobs) -> tuple[Any, ...]:
        """All that a call is matched by: its shape's items, or with no `key` its signature."""
        return tuple(self.key(*args, **kwargs).items()) if self.key else self._signature(args, kwargs)

    def explain_seen(self, seen: tuple[Any, ...], place: torch.device, config: Knobs | None) -> Explanation:
        shape = self.schema.parse(dict(seen)) if self.key else None
        device = runtime.describe(place)
        explained = functools.partial(Explanation, self.schema.name, shape)
        if isinstance(config, Mapping) and config.keys() >= self.schema.space.keys():
            return explained(self.complete(config, shape, device), "config")
        signature = None if self.key else signature_text(seen)
        query = Query(self.schema, lambda: self.version, device.name, runtime.environment(), shape, signature)
        finding = resolver.find(query, is_chosen=config is not None)
        answer = finding.answer
        if config is None and answer and (served := self._as_launched(answer, device)) is not None:
            return explained(served, answer.match, answer)
        usual = self.complete({} if config is None else config, shape, device)
        if failure := finding.failure_of(usual):
            given = {knob: usual[knob] for knob in config or ()}
            if (passed := self._fallback(finding, shape, given)) is not None:
                return explained(passed, "fallback")
            if is_fault(failure.trial):
                raise NothingPassedError(
                    f"{self.schema.name} {failure.study.shape}: {failure}. Nothing passed that could run in "
                    "its place: mend the kernel and tune it, or give every knob in config="
                )
        return explained(usual, "default" if config is None else "config")

    def _as_launched(self, answer: Answer, device: Device) -> Config | None:
        """A winner of this version runs as it was checked. Another's may lack knobs that were added since."""
        config = answer.config
        if self.schema.nearest and config.keys() != self.schema.space.keys():
            config = self.complete({}, answer.shape, device).replace(config)
            return config if self.schema.allows(config, answer.shape) else None
        return config

    def _fallback(self, finding: Finding, shape: Shape | None, given: Knobs) -> Config | None:
        """The fastest that this version has passed on this shape with the knobs `given`."""
        answer = finding.answer
        is_checked = answer and answer.match == "exact" and answer.winner.study.version == self.version
        for passed in (*([answer.winner] if answer and is_checked else []), *finding.passes):
            config = passed.trial.config
            fits = config.keys() == self.schema.space.keys() and given.items() <= config.items()
            if fits and self.schema.allows(config, shape or passed.study.shape):
                return config
        return None

    def complete(self, given: Knobs, shape: Shape | None, device: Device) -> Config:
        """`given`, with legal defaults for the knobs that it leaves out."""
        if not isinstance(given, Mapping):
            raise InputError(f"config must be a mapping of knobs, not {type(given).__name__}")
        given = {knob: self.schema.parse_knob(knob, value) for knob, value in given.items()}
        default = self.default
        if callable(default):
            default = self.of_shape(default, shape, device=device, given=given) if shape is not None else None
        first = Config({knob: values[0] for knob, values in self.schema.space.items()})
        preferred = {knob: self.schema.parse_knob(knob, value) for knob, value in (default or {}).items()}
        return closest_legal(self.schema, shape, first.replace(preferred), given)

    def arguments(self, shape: Shape) -> dict[str, Any]:
        """A shape as the keyword arguments of `inputs`: dtypes become torch's."""
        dtypes = {f.name for f in self.schema.fields if f.kind == "dtype"}
        return {name: runtime.torch_dtype(v) if name in dtypes else v for name, v in shape.items()}

    def of_shape(self, function: Callable[..., Any], shape: Shape, **extras: Any) -> Any:
        """Calls an option that takes either the shape, or some of its fields by name, and any `extras`."""
        offered = dict.fromkeys(f.name for f in self.schema.fields) | self.arguments(shape) | extras
        parameters = inspect.signature(function).parameters
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return function(**self.arguments(shape))
        wanted = [n for n, p in parameters.items() if p.default is p.empty or n in shape or n in extras]
        return function(**{name: offered.get(name, shape) for name in wanted})

    def call_signature(self, args: Sequence[Any], kwargs: Knobs) -> str:
        return signature_text(self._signature(args, kwargs))

    def _signature(self, args: Sequence[Any], kwargs: Knobs) -> tuple[Any, ...]:
        """An argument counts the same whether it is given by position or by name."""
        ordered, named = list(args), dict(kwargs)
        for name in self._positional[len(args) :]:
            if name not in named:
                break
            ordered.append(named.pop(name))
        return call_signature(ordered, named)


_numbers = itertools.count()
by_number: weakref.WeakValueDictionary[int, Tunable] = weakref.WeakValueDictionary()


def _device_of(args: Sequence[Any], kwargs: Knobs) -> torch.device:
    """The first tensor's. Where every operand is wrapped, as in FP8, the first GPU that one names."""
    values = (*args, *kwargs.values())
    for value in values:
        first = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(first, torch.Tensor):
            return first.device
    for value in values:
        if isinstance(device := getattr(value, "device", None), torch.device) and device.type == "cuda":
            return device
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def tunable(
    *,
    inputs: Callable[..., Any],
    reference: Callable[..., Any],
    space: Mapping[str, Iterable[Any]] | None = None,
    key: Callable[..., Mapping[str, Any]] | None = None,
    name: str | None = None,
    where: Where | None = None,
    default: Knobs | Callable[..., Knobs] | None = None,
    tolerance: Tolerance | Callable[..., Tolerance] = None,
    flops: Callable[..., float] | None = None,
    bytes: Callable[..., float] | None = None,
    baselines: Mapping[str, BaselineFunction] | None = None,
    nearest: Sequence[str] | None = None,
    shortlist: Callable[[Shape, Device], Iterable[Config]] | None = None,
    schema: Schema | None = None,
    served_by: str | None = None,
    rivals: Callable[[Shape, Device], Mapping[str, Knobs]] | None = None,
    refinements: Sequence[Refinement] = (),
    also_check: Callable[[Shape], Iterable[Mapping[str, Any]]] | None = None,
    unpack: Callable[[Any], Any] | None = None,
    release: str | None = None,
) -> Callable[[Callable[..., Any]], Tunable]:
    """Declares a launcher whose keyword arguments include the knobs in `space`.

    `inputs(device, **fields)` makes its arguments: a tuple, which may end in a `Keywords`. `reference` takes
    the same arguments, and gives the same result and in-place effects. docs/tunable.md has every option.
    `schema` stands for `name`, `space`, `where` and `nearest`, where those live in a module free of torch.
    `served_by` is the `module:function` that programs call instead, so that the version covers it too.
    """
    if (space is None) == (schema is None):
        raise InputError("tunable needs space=, a mapping from each knob to its values")
    check_functions(
        inputs=inputs,
        reference=reference,
        key=key,
        where=where,
        flops=flops,
        bytes=bytes,
        shortlist=shortlist,
        rivals=rivals,
        also_check=also_check,
        unpack=unpack,
    )
    check_refinements(refinements)
    check_version_prefix(release)
    check_options(name, space, default, nearest, baselines)

    def declare(launch: Callable[..., Any]) -> Tunable:
        check_launcher(launch)
        declared = schema or infer_schema(launch, name, space or {}, inputs, where, nearest)
        try:
            inspect.signature(launch).bind_partial(**dict.fromkeys(declared.space))
        except TypeError as error:
            raise InputError(f"{declared.name} must take every knob as a keyword argument: {error}") from None
        kernel = Tunable(
            launch,
            declared,
            inputs,
            reference,
            key=key,
            default=default,
            tolerance=tolerance,
            flops=flops,
            bytes=bytes,
            baselines=baselines or {},
            shortlist=shortlist,
            served_by=served_by,
            rivals=rivals,
            refinements=refinements,
            also_check=also_check,
            unpack=unpack,
            release=release,
        )
        functools.update_wrapper(kernel, launch, updated=())
        return kernel

    return declare


class Keywords(dict[str, Any]):
    """As the last item that `inputs` returns: the keyword arguments of the call."""


def explain(fn: Any, /, *args: Any, config: Knobs | None = None, **kwargs: Any) -> Explanation:
    """The configuration that `fn(*args, **kwargs)` would use, and where it comes from. Launches nothing."""
    kernel = getattr(fn, "tunable", fn)
    if not isinstance(kernel, Tunable):
        raise InputError(f"fn must be one of tiletune's kernels or declared with tunable, not {fn!r}")
    with torch.no_grad():
        if route := getattr(fn, "route", None):
            kernel, args, kwargs = route(*args, **kwargs)
        return kernel.explain(args, kwargs, config)
