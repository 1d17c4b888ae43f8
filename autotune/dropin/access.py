"""Which arguments a kernel reads and writes: by its compiled IR, or as seen in the interpreter."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import triton

from tiletune.autotune.dropin.arguments import TensorArgument, leaves
from tiletune.autotune.dropin.options import IS_TESTED_TRITON

# Any other operation that takes a pointer is taken to read and to write through it.
_LOADS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_STORES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
_PASSES_POINTERS_ON = {
    "arith.select",
    "scf.condition",
    "scf.for",
    "scf.if",
    "scf.while",
    "scf.yield",
    "tt.addptr",
    "tt.advance",
    "tt.bitcast",
    "tt.broadcast",
    "tt.cat",
    "tt.expand_dims",
    "tt.join",
    "tt.make_tensor_descriptor",
    "tt.make_tensor_ptr",
    "tt.reshape",
    "tt.splat",
    "tt.split",
    "tt.trans",
    "ttg.convert_layout",
}
_FOREIGN_CODE = {"tt.elementwise_inline_asm", "tt.extern_elementwise"}


@dataclass
class MemoryAccess:
    """Arguments by name. `tables` may hold addresses that the kernel writes to.

    `needs_address` says that it surely writes to one that it did not work out from a pointer.
    """

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)
    writes_by_address: bool = False
    needs_address: bool = False

    @property
    def names(self) -> set[str]:
        """The parameters that it speaks of, with a tuple for any of its items."""
        return {label.partition("[")[0] for label in self.read | self.written | self.tables}


def compiled_access(kernel: Any) -> MemoryAccess | None:
    """None where the IR is missing, unfamiliar, not what runs, or cannot be matched to the arguments."""
    if kernel is None or not IS_TESTED_TRITON:
        return None
    from triton._C.libtriton import ir
    from triton.compiler.compiler import make_backend

    if triton.knobs.compilation.override or getattr(kernel.metadata, "ir_override", None):
        return None
    text = kernel.asm.get("ttir") or kernel.asm.get("ttgir")  # Gluon starts at the second
    if not text:
        return None
    context = ir.context()
    ir.load_dialects(context)
    make_backend(kernel.metadata.target).load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        file.write(text)
        file.flush()
        try:
            module = ir.parse_mlir_module(file.name, context)
        except RuntimeError:
            return None
    entry = module.get_function(module.get_entry_func_name())
    parameters = [entry.args(index) for index in range(entry.get_num_args())]
    pointers = [value.id() for value in parameters if _is_pointer(value)]
    types = (leaf for name, kind in kernel.src.signature.items() for leaf in leaves(name, kind))
    names = [name for name, kind in types if kind.startswith(("*", "tensordesc"))]
    if len(names) != len(pointers):
        return None
    flow = _Flow(value.id() for value in parameters)
    module.walk(flow.add)
    return flow.access(dict(zip(pointers, names, strict=True)))


def _is_pointer(value: Any) -> bool:
    kind = str(value.get_type())
    return "!tt.ptr" in kind or "tensordesc" in kind


@dataclass
class _Origins:
    """Values that pointers were offset from, and values that addresses were worked out or loaded from."""

    bases: set[int] = field(default_factory=set)
    addresses: set[int] = field(default_factory=set)


class _Flow:
    """Which values each value of a module is made from. A value goes by its id."""

    def __init__(self, parameters: Iterable[int]) -> None:
        self._sources: dict[int, list[int]] = {parameter: [] for parameter in parameters}
        self._read: list[int] = []
        self._written: list[int] = []
        self._foreign_addresses: list[int] = []
        self._from_address: set[int] = set()
        self._from_pointer: set[int] = set()
        # By region. The walk comes to an operation after all that is inside it.
        self._block_arguments: dict[int, list[int]] = {}
        self._yielded: dict[int, list[int]] = defaultdict(list)

    def add(self, op: Any) -> None:
        name = op.get_name()
        values = [op.get_operand(index) for index in range(op.get_num_operands())]
        results = [op.get_result(index) for index in range(op.get_num_results())]
        operands = [value.id() for value in values]
        pointers = [value.id() for value in values if _is_pointer(value)]
        if name in ("scf.yield", "scf.condition"):
            block = op.get_block()
            region = block.get_parent().id()
            self._block_arguments[region] = [block.arg(i).id() for i in range(block.get_num_arguments())]
            self._yielded[region] = operands[1:] if name == "scf.condition" else operands
        elif name in ("scf.for", "scf.if", "scf.while"):
            regions = [op.get_region(index).id() for index in range(op.get_num_regions())]
            self._add_control_flow(name, operands, [result.id() for result in results], regions)
        elif name != "tt.call":
            for result in results:
                is_offset = name in _PASSES_POINTERS_ON and _is_pointer(result)
                self._sources[result.id()] = pointers if is_offset or name in _LOADS else operands
                if _is_pointer(result) and not is_offset:
                    self._from_address.add(result.id())
                if name == "tt.ptr_to_int":
                    self._from_pointer.add(result.id())
        if name not in _PASSES_POINTERS_ON:
            self._read += pointers[1:] if name in _STORES else pointers
            self._written += [] if name in _LOADS else pointers
        if name in _FOREIGN_CODE and not op.get_bool_attr("pure"):
            self._foreign_addresses += [value.id() for value in values if "i64" in str(value.get_type())]

    def _add_control_flow(
        self, name: str, operands: list[int], results: list[int], regions: list[int]
    ) -> None:
        def feed(targets: Sequence[int], *sources: Sequence[int]) -> None:
            for target, *origins in zip(targets, *sources, strict=True):
                self._sources[target] = origins

        yielded = [self._yielded[region] for region in regions]
        if name == "scf.if" and results:
            feed(results, *yielded)
        elif name == "scf.for":
            counter, *carried = self._block_arguments[regions[0]]
            self._sources[counter] = operands[:3]
            feed(carried, operands[3:], yielded[0])
            feed(results, operands[3:], yielded[0])
        elif name == "scf.while":
            feed(self._block_arguments[regions[0]], operands, yielded[1])
            feed(self._block_arguments[regions[1]], yielded[0])
            feed(results, yielded[0])

    def _origins(self, pointers: Iterable[int]) -> _Origins:
        origins = _Origins()
        todo = [(pointer, False) for pointer in pointers] + [(v, True) for v in self._foreign_addresses]
        while todo:
            value, is_address = todo.pop()
            seen = origins.addresses if is_address else origins.bases
            if value not in seen:
                seen.add(value)
                is_address = (is_address or value in self._from_address) and value not in self._from_pointer
                todo += [(source, is_address) for source in self._sources.get(value, ())]
        return origins

    def access(self, names: dict[int, str]) -> MemoryAccess:
        """A pointer that goes into a call or a branch counts as used there, so it is not followed further."""

        def named(values: Iterable[int]) -> set[str]:
            return {names[value] for value in values if value in names}

        read, written = self._origins(self._read), self._origins(self._written)
        # An address that came out of a call or a branch may be from any argument.
        is_lost = not written.addresses <= self._sources.keys()
        return MemoryAccess(
            read=named(names if read.addresses else read.bases),
            written=named(written.bases),
            tables=named(names if is_lost else written.addresses),
            writes_by_address=bool(written.addresses),
            needs_address=bool(written.bases & self._from_address) and not self._from_pointer,
        )


@contextlib.contextmanager
def interpreted_access(arguments: Sequence[TensorArgument]) -> Iterator[MemoryAccess]:
    """Fills up as the interpreter runs. It holds for these values of the arguments alone."""
    from triton._C.libtriton import interpreter as simulated_memory

    access, spans = MemoryAccess(), [(argument.name, argument.span) for argument in arguments]

    def noting(name: str, pointers_at: int, mask_at: int | None, *uses: set[str]) -> Callable[..., Any]:
        operation = getattr(simulated_memory, name)

        def noted(*args: Any) -> Any:
            pointers, mask = args[pointers_at], True if mask_at is None else np.asarray(args[mask_at], bool)
            for label, span in spans:
                is_new = any(label not in use for use in uses)
                if is_new and ((pointers >= span.start) & (pointers < span.stop) & mask).any():
                    for use in uses:
                        use.add(label)
            return operation(*args)

        return noted

    with mock.patch.multiple(
        simulated_memory,
        load=noting("load", 0, 1, access.read),
        store=noting("store", 0, 2, access.written),
        atomic_rmw=noting("atomic_rmw", 1, 3, access.read, access.written),
        atomic_cas=noting("atomic_cas", 0, None, access.read, access.written),
    ):
        yield access
