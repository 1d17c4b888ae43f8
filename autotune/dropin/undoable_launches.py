"""Launches that are undone afterwards, and what each of them wrote."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.dropin.access import MemoryAccess, interpreted_access
from tiletune.autotune.dropin.arguments import TensorArgument, pointees, tensors_among
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.options import IS_TESTED_TRITON
from tiletune.autotune.dropin.saved_tensors import SavedTensor, SavedTensors, where_it_fits
from tiletune.autotune.values.mappings import Config


class IrreversibleWriteError(Exception):
    """A launch would write to memory that cannot be put back."""


@dataclass(frozen=True)
class TensorResult:
    """What a launch left in one tensor, as flat bits.

    `rewritten` marks elements that it stored, though they may not have changed. Where the result is not
    `exact`, the kernel also reads the tensor, and there is no telling which of the unchanged ones it stored.
    """

    bits: torch.Tensor
    rewritten: torch.Tensor | None = None
    exact: bool = True


class UndoableLaunches:
    def __init__(self, call: Invocation) -> None:
        self.call = call
        self.saved = SavedTensors(tensors_among(call.named))
        self.written: set[str] = set()
        self._accesses: Mapping[Config, MemoryAccess | None] = {}

    def watch(self, accesses: Mapping[Config, MemoryAccess | None]) -> None:
        """Copies all that any of the configurations can write: everything, if one's access is not known."""
        self._accesses = accesses
        arguments, known = self.saved.arguments, [each for each in accesses.values() if each]
        is_unsure = len(known) < len(accesses)
        self.written = {name for access in known for name in access.written}
        self.saved.watch(each for each in arguments if is_unsure or each.name in self.written)
        if is_unsure or any(access.writes_by_address for access in known):
            tables = {name for access in known for name in access.tables}
            behind = pointees(self.call.named, [a for a in arguments if is_unsure or a.name in tables])
            is_blind = not behind.tensors and any(access.needs_address for access in known)
            if is_blind or (behind.missing and not is_unsure):
                raise IrreversibleWriteError
            self.saved.watch(behind.tensors)
            arguments += behind.tensors

    def results(self, config: Config) -> dict[SavedTensor, TensorResult]:
        """A second launch, on inverted bits, shows which of the unchanged elements were written.

        Only a tensor that the kernel never reads is inverted: another could be an index, or a lock.
        """
        watched, arguments = self.saved.watched.values(), self.saved.arguments
        # The interpreter works on copies of a GPU's tensors, at addresses that are not known here.
        is_seen = INTERPRETING and IS_TESTED_TRITON and all(argument.bits.is_cpu for argument in arguments)
        with (
            interpreted_access(arguments) if is_seen else contextlib.nullcontext(self._accesses[config])
        ) as access:
            left = self.call.launch_as_trial(
                config, lambda: {t: t.copy() for t in watched if t.has_changed()}
            )
        self.written |= access.written if access else {tensor.name for tensor in left}
        results = {t: TensorResult(left.get(t, t.before), exact=self._is_exact(t, access)) for t in watched}
        doubtful = [
            tensor
            for tensor, result in results.items()
            if result.exact and access and tensor.name in access.written
            if where_it_fits(lambda old, new: bool((old == new).any()), tensor.before, result.bits)
        ]
        if not doubtful:
            return results
        self.saved.restore()
        for tensor in doubtful:
            tensor.invert()
        masks = self.call.launch_as_trial(config, lambda: {t: t.written_since_inverted() for t in doubtful})
        return results | {tensor: replace(results[tensor], rewritten=masks[tensor]) for tensor in doubtful}

    def _is_exact(self, tensor: TensorArgument, access: MemoryAccess | None) -> bool:
        if access is None or access.writes_by_address:
            return False
        sharing = {other.name for other in self.saved.arguments if other.overlaps(tensor.span)}
        if tensor.name in access.written:
            return not sharing & access.read
        return not sharing & access.written
