"""`tiletune validate`"""

from collections import Counter
from typing import Annotated

import typer

from tiletune.autotune.cli.junit import REPORT, Outcome, ReportCase, write_report
from tiletune.autotune.cli.options import AsJson, Database, Force, OptionalKernel, Timeout
from tiletune.autotune.cli.output import brief, notice, print_json, print_line, print_table
from tiletune.autotune.cli.running import announce, open_results, recorded_run
from tiletune.autotune.exchange.destination import Destination
from tiletune.autotune.lookup.library import Library
from tiletune.autotune.store.location import locate
from tiletune.autotune.sweep.validate import validate, validation_json
from tiletune.autotune.values.records import Validation, Verdict
from tiletune.autotune.workers.rig import Rig

_REGRESSIONS = (Verdict.SLOWER, Verdict.BROKEN)


def command(
    kernel: OptionalKernel = None,
    retune: Annotated[bool, typer.Option("--retune", help="Search again where slower or broken.")] = False,
    junit: Annotated[str | None, typer.Option(metavar="FILE", help="Write a JUnit XML report here.")] = None,
    force: Force = False,
    timeout: Timeout = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Run the stored winners again. Exits with 1 if one is broken or slower, or if none could be run."""
    report = Destination(junit, REPORT, db, force) if junit else None
    if report:
        report.check()
    with Rig(timeout) as rig, open_results(db, as_json, kernel) as store:
        library = Library(store)
        loaded = rig.load(kernel) if kernel and ":" in kernel else None
        name = loaded.schema.name if loaded else library.schema(kernel).name if kernel else None
        devices = [stored.device for stored in store.devices()]
        winners = [winner for device in devices for winner in library.served(device, rig.environment, name)]
        # A winner that needed a longer limit to be tuned is not broken for needing it now.
        if timeout is None:
            rig.timeout_s = max([rig.timeout_s, *(winner.trial.timeout_s or 0.0 for winner in winners)])
        announce(rig)
        _note_unserved(library, name)
        with recorded_run(store, "validate", {"kernel": name, "retune": retune}) as run:
            load = (lambda _: loaded) if loaded else None
            validations = validate(store, rig, winners, run.id, retune=retune, observer=run, load=load)
            run.results = [validation_json(validation) for validation in validations]
    counts = Counter(validation.verdict for validation in validations)
    labels = [brief(v.winner.study.shape, library.schema(v.winner.study.kernel)) for v in validations]
    if as_json:
        print_json({"run": run.id, "results": run.results})
    elif validations:
        rows = (
            [v.winner.study.kernel, v.winner.workload.name or label, v.verdict, _evidence(v)]
            for v, label in zip(validations, labels, strict=True)
        )
        print_table(["kernel", "shape", "verdict", "evidence"], rows)
        print_line("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if report:
        write_report(report, [_report_case(validation) for validation in validations])
    if counts[Verdict.SKIPPED] == len(validations):
        nothing = (
            f"No winner{f' of {name}' if name else ''} is stored in {locate(db).name}: run `tiletune tune`."
        )
        notice("No winner could be run here." if validations else nothing)
        raise typer.Exit(1)
    if any(counts[verdict] for verdict in _REGRESSIONS):
        raise typer.Exit(1)


def _note_unserved(library: Library, kernel: str | None) -> None:
    """With every winner withdrawn a shape gets no verdict, which must not read as a pass."""
    for standing in library.unserved(kernel):
        shape = f"{standing.kernel} {brief(standing.shape, library.schema(standing.kernel))}"
        notice(f"{shape} has no winner left on {standing.device.name}: mend it and tune it again")


def _evidence(validation: Validation) -> str:
    if validation.replacement is None:
        return validation.detail + (
            "; nothing is served in its place" if validation.verdict == "broken" else ""
        )
    return f"{validation.detail}; now served: {validation.replacement}"


def _report_case(validation: Validation) -> ReportCase:
    study, verdict = validation.winner.study, validation.verdict
    outcome: Outcome = (
        "failure" if verdict in _REGRESSIONS else "skipped" if verdict == Verdict.SKIPPED else "passed"
    )
    name = f"{study.shape} on {study.device.name}"
    return ReportCase(study.kernel, name, outcome, f"{verdict}: {_evidence(validation)}")
