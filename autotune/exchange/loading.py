"""Reading an export, once it is known that the file may be one and that the memory can hold it."""

import json
import os
from pathlib import Path
from typing import Any

from tiletune.autotune.exchange.document import from_document
from tiletune.autotune.exchange.memory import require_memory
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.stored import Snapshot

# At the peak of reading, the parsed JSON and the checked values are held together: 5.2 was measured.
_MEMORY_PER_BYTE = 6
_PIECE_BYTES = 2**22


def read_export(path: str | Path) -> Snapshot:
    return from_document(read_json(path), str(path))


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(_bytes(path))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged, or is not an export in tiletune's own format: {error}"
        ) from None


def _bytes(path: str | Path) -> bytes:
    """A pipe has no size to ask for, so it is judged as it comes."""
    with Path(path).expanduser().open("rb") as file:
        pieces = [file.read(_PIECE_BYTES)]
        if b"{" not in pieces[0][:256]:
            raise ValueError("it does not begin with {")
        while pieces[-1]:
            size = max(os.fstat(file.fileno()).st_size, sum(map(len, pieces)))
            advice = "export it again in parts, by kernel or by --device, or without --all"
            require_memory(size * _MEMORY_PER_BYTE, f"reading {path}", advice)
            pieces.append(file.read(_PIECE_BYTES))
    return b"".join(pieces)
