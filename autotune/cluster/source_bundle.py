"""A user's kernel file, with the modules beside it that it imports, packed for another machine."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tiletune.autotune.values.errors import InputError

MAX_BYTES = 32 << 20


@dataclass(frozen=True)
class SourceBundle:
    """`files` is empty for a kernel in a module, which every node must have installed."""

    target: str
    files: dict[str, bytes]

    @classmethod
    def of(cls, target: str) -> Self:
        place = target.rpartition(":")[0]
        if not place.endswith(".py"):
            return cls(target, {})
        folder, waiting, size = Path(place).parent, [Path(place)], 0
        files: dict[str, bytes] = {}
        while waiting:
            path = waiting.pop()
            name = str(path.relative_to(folder))
            if name not in files:
                files[name] = path.read_bytes()
                size += len(files[name])
                waiting += _imported(files[name], folder)
            if size > MAX_BYTES:
                raise InputError(
                    f"{place} imports more than {MAX_BYTES >> 20} MiB of source from its folder: "
                    "install it on every node, and name it as module:name"
                )
        return cls(target, files)

    def is_here(self) -> bool:
        """Whether this machine has the same files in the same place."""
        folder = Path(self.target).parent
        try:
            return all((folder / name).read_bytes() == data for name, data in self.files.items())
        except OSError:
            return False

    def unpack(self, folder: Path) -> str:
        """Returns the target of the copy."""
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return str(folder / Path(self.target).name)


def _imported(source: bytes, folder: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # a file of a package that the kernel never imports
        return
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for top in {name.partition(".")[0] for name in names}:
        yield from filter(Path.is_file, [folder / f"{top}.py", *(folder / top).rglob("*.py")])
