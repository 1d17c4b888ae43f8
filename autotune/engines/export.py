"""Writing winners as the files that an engine loads."""

import functools
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tiletune.autotune.engines.engine import Engine, FileEntry, FileLayout
from tiletune.autotune.engines.tables import LayerEvidence
from tiletune.autotune.exchange.destination import Destination, FileKind
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.evidence import qualifies
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Trial
from tiletune.autotune.values.work import PreparerCalls
from tiletune.autotune.workers.pool import WorkerPool

_OPENING = re.compile(rb'\s*\{\s*"(\d+|triton_version)"')


@dataclass(frozen=True)
class LayerFiles:
    evidence: LayerEvidence
    layout: FileLayout
    table: Mapping[int, Config]


def plan_files(
    pool: WorkerPool, engine: Engine, layers: Sequence[LayerEvidence]
) -> tuple[list[LayerFiles], list[tuple[LayerEvidence, str]]]:
    """The layers that can be written, and the others with the reason."""
    target, planned, refused = engine.schema.target, dict[str, LayerFiles](), []
    version = pool.load(target).version
    for each in layers:
        layout = pool.prepare(
            PreparerCalls.run, target, functools.partial(engine.layout, each.layer, each.device)
        )
        try:
            files = LayerFiles(each, layout, each.table(version, layout.triton))
        except InputError as error:
            refused.append((each, str(error)))
            continue
        if (other := planned.setdefault(layout.names[0], files)) is not files:
            ours, theirs = each.layer.items(), other.evidence.layer.items()
            first, second = (
                str(Shape(sorted(only))) or "--device" for only in (theirs - ours, ours - theirs)
            )
            raise InputError(
                f"{engine.title} would read two layers from {layout.names[0]}: "
                f"export them to different folders, with {first} and with {second}"
            )
    return list(planned.values()), refused


def write_files(
    store: Store,
    engine: Engine,
    layers: Sequence[LayerFiles],
    folder: Path,
    database: str | None,
    force: bool,
) -> tuple[list[Path], int]:
    """Writes nothing unless all may be written. Returns our files, and how many bundled ones were copied."""
    contents: list[tuple[Destination, dict[str, FileEntry]]] = []
    for files in layers:
        earlier = _earlier_winners(store, engine, files.evidence)
        for index, name in enumerate(files.layout.names):
            content = {str(count): engine.entries(config)[index] for count, config in files.table.items()}
            loss = functools.partial(_loss, engine, files, index, earlier)
            kind = FileKind(f"a file of {engine.title}'s configurations", _OPENING, loss)
            advice = "name another folder, or give --force to replace it"
            contents.append((Destination(str(folder / name), kind, database, force, advice), content))
    for destination, _ in contents:
        if destination.path.parent.exists():
            destination.check()
    try:
        copied = _copy_hidden(layers[0].layout, folder)
        for destination, content in contents:
            destination.path.parent.mkdir(parents=True, exist_ok=True)
            with destination.writing() as file:
                file.write(json.dumps(content, indent=4) + "\n")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return [Path(destination.name) for destination, _ in contents], copied


def _copy_hidden(layout: FileLayout, folder: Path) -> int:
    """So that other models go on finding the files that they use today. Replaces none."""
    sources = (layout.bundled / layout.hidden).rglob("*.json") if layout.hidden else ()
    copies = {source: folder / source.relative_to(layout.bundled) for source in sources}
    missing = {source: copy for source, copy in copies.items() if not (copy.exists() or copy.is_symlink())}
    for source, copy in missing.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with Destination(str(copy), FileKind("a bundled file", _OPENING)).replacing() as partial:
            shutil.copyfile(source, partial)
    return len(missing)


def _earlier_winners(store: Store, engine: Engine, evidence: LayerEvidence) -> dict[str, set[Config]]:
    """For each token count, all that an export of this database may once have held."""
    winners = defaultdict(set)
    for shape in evidence.shapes:
        rounds = defaultdict[object, list[Trial]](list)
        for study, trial in store.history(engine.schema.name, shape.shape, shape.device):
            if qualifies(trial):
                rounds[study, trial.measured_at].append(trial)
        for trials in rounds.values():
            fastest = max(trials, key=lambda trial: (-(trial.latency_us or 0.0), trial.uid))
            winners[str(shape.shape["tokens"])].add(fastest.config)
    return winners


def _loss(
    engine: Engine, files: LayerFiles, index: int, earlier: Mapping[str, set[Config]], path: Path
) -> str | None:
    """Nothing is lost with a copy of a bundled file, or with a winner that a later one replaces."""
    text, name = path.read_bytes(), Path(files.layout.names[index]).name
    bundled = (file for file in files.layout.bundled.rglob("*.json") if file.name == name)
    if any(not file.samefile(path) and file.read_bytes() == text for file in bundled):
        return None
    try:
        held = json.loads(text)
    except (ValueError, RecursionError):
        return "is damaged or was edited, and may hold entries that would be lost"
    counts = set(map(str, files.table))
    lost = [
        count
        for count, entry in held.items()
        if count not in counts or all(entry != engine.entries(config)[index] for config in earlier[count])
    ]
    if not lost:
        return None
    return f"has entries that would be lost, such as that for {lost[0][:20]}"
