"""`tiletune validate`"""

from collections import Counter
from typing import Annotated

import typer

from tiletune.autotune.cli.junit import REPORT, CaseResult, ReportCase, write_report
from tiletune.autotune.cli.options import AsJson, Database, Force, OptionalKernel, Timeout
from tiletune.autotune.cli.output import brief, notice, print_json, print_line, print_table
from tiletune.autotune.cli.running import announce, open_results, recorded_run
from tiletune.autotune.exchange.destination import Destination
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.location import locate
from tiletune.autotune.sweep.subjects import load_named, shapes_where_nothing_passed, winners_to_check
from tiletune.autotune.sweep.validate import nothing_passed_json, validate, validation_json
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.evidence import Failure
from tiletune.autotune.values.records import Validation, Verdict, Winner
from tiletune.autotune.values.setups import Setup
from tiletune.autotune.values.work import LoadedKernel
from tiletune.autotune.workers.pool import WorkerPool

_REGRESSIONS = (Verdict.SLOWER, Verdict.BROKEN)


def command(
    kernel: OptionalKernel = None,
    retune: Annotated[bool, typer.Option("--retune", help="Search again where slower or broken.")] = False,
    allow_skips: Annotated[
        bool, typer.Option("--allow-skips", help="Pass although a kernel could not be imported or run.")
    ] = False,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Store nothing and withdraw nothing. --db may be an export.")
    ] = False,
    junit: Annotated[str | None, typer.Option(metavar="FILE", help="Write a JUnit XML report here.")] = None,
    force: Force = False,
    timeout: Timeout = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Run the stored winners again. Exits with 1 if one is broken or slower, or could not be run."""
    if read_only and retune:
        raise InputError("--retune stores new winners, so it cannot go with --read-only")
    report = Destination(junit, REPORT, db, force) if junit else None
    if report:
        report.check()
    with WorkerPool(timeout) as pool, open_results(db, as_json, kernel, scratch=read_only) as store:
        lookup = WinnerLookup(store)
        loaded = pool.load(kernel) if kernel and ":" in kernel else None
        name = loaded.schema.name if loaded else lookup.schema(kernel).name if kernel else None

        def load(name: str) -> LoadedKernel:
            return loaded or load_named(pool, lookup.schema(name))

        winners = winners_to_check(lookup, pool, load, name)
        # A winner that needed a longer limit to be tuned is not broken for needing it now.
        if timeout is None:
            pool.timeout_s = max([pool.timeout_s, *(winner.trial.timeout_s or 0.0 for winner in winners)])
        announce(pool)
        all_wrong = shapes_where_nothing_passed(lookup, pool, load, name)
        _note_never_passed(lookup, name, all_wrong)
        with recorded_run(store, "validate", {"kernel": name, "retune": retune}) as run:
            store.plan_validation(run.id, winners)
            validations = validate(store, pool, winners, run.id, load, retune=retune, observer=run)
            run.results = [*map(validation_json, validations), *map(nothing_passed_json, all_wrong)]
    for checked, file in dict.fromkeys((v.winner.study.kernel, v.file) for v in validations if v.file):
        notice(f"{checked} was checked as it is in {file}")
    failed = [_fails(v, allow_skips) or (read_only and v.default_fault is not None) for v in validations]
    if as_json:
        print_json({"run": None if read_only else run.id, "results": run.results})
    elif run.results:
        _print_versions(validations)
        _print_verdicts(validations, all_wrong, lookup, read_only)
    if report:
        cases = [_report_case(v, fails, read_only) for v, fails in zip(validations, failed, strict=True)]
        write_report(report, [*cases, *map(_nothing_passed_case, all_wrong)])
    if read_only:
        notice("Nothing was stored or withdrawn (--read-only).")
        if any(validation.default_fault for validation in validations):
            notice("Calls run a faulty default until `validate` has stored that the winners still pass.")
    if all(validation.verdict is Verdict.SKIPPED for validation in validations):
        nothing = (
            f"No winner{f' of {name}' if name else ''} is stored in {locate(db).name}: run `tiletune tune`."
        )
        notice("No winner could be run here." if validations else nothing)
        raise typer.Exit(1)
    if any(_fails(v, allow_skips) for v in validations if v.verdict is Verdict.SKIPPED):
        notice("A winner that could not be run is a failure. If that is meant, give --allow-skips.")
    if any(failed) or all_wrong:
        raise typer.Exit(1)


def _fails(validation: Validation, allow_skips: bool) -> bool:
    if validation.verdict is Verdict.SKIPPED:
        return not (validation.excused or allow_skips)
    return validation.verdict in _REGRESSIONS


def _note_never_passed(lookup: WinnerLookup, kernel: str | None, all_wrong: list[Failure]) -> None:
    """Those that today's code has not been seen to fail, and so get no verdict."""
    judged = {(each.study.kernel, each.study.device, each.study.shape) for each in all_wrong}
    for evidence in lookup.evidence(kernel):
        is_judged = (evidence.kernel, evidence.device, evidence.shape) in judged
        if evidence.failures and not (evidence.winners or evidence.withdrawn or is_judged):
            shape = f"{evidence.kernel} {brief(evidence.shape, lookup.schema(evidence.kernel))}"
            notice(f"{shape} has never had a winner on {evidence.device.name}: mend it and tune it")


def _versions(validation: Validation) -> str:
    then = Setup.of(validation.winner.study)
    return then.change_to(Setup.of(validation.study or validation.winner.study)) or f"unchanged: {then}"


def _print_versions(validations: list[Validation]) -> None:
    counts = Counter((v.winner.study.kernel, _versions(v)) for v in validations if v.study)
    for (kernel, versions), count in counts.items():
        print_line(f"{kernel}, {count} winner{'s' * (count != 1)}: {versions}")
    if counts:
        print_line("")


def _print_verdicts(
    validations: list[Validation], all_wrong: list[Failure], lookup: WinnerLookup, read_only: bool
) -> None:
    def subject(of: Winner | Failure) -> list[str]:
        return [of.study.kernel, of.workload.name or brief(of.study.shape, lookup.schema(of.study.kernel))]

    rows = [[*subject(v.winner), v.verdict, _evidence(v, read_only)] for v in validations]
    rows += [[*subject(fault), Verdict.BROKEN, f"nothing passed: {fault}"] for fault in all_wrong]
    print_table(["kernel", "shape", "verdict", "evidence"], rows)
    counts = Counter([*(v.verdict for v in validations), *(Verdict.BROKEN for _ in all_wrong)])
    print_line("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


def _evidence(validation: Validation, read_only: bool) -> str:
    if validation.replacement is not None:
        return f"{validation.detail}; {'would be' if read_only else 'now'} served: {validation.replacement}"
    if validation.verdict is Verdict.BROKEN:
        return f"{validation.detail}; nothing {'would be' if read_only else 'is'} served in its place"
    return validation.detail


def _nothing_passed_case(failure: Failure) -> ReportCase:
    study = failure.study
    name = f"{study.shape} on {study.device.name}"
    return ReportCase(study.kernel, name, "failure", f"nothing passed: {failure}")


def _report_case(validation: Validation, failed: bool, read_only: bool) -> ReportCase:
    study, verdict = validation.winner.study, validation.verdict
    outcome: CaseResult = "failure" if failed else "skipped" if verdict == Verdict.SKIPPED else "passed"
    name = f"{study.shape} on {study.device.name}"
    versions = f" ({_versions(validation)})" if validation.study else ""
    return ReportCase(study.kernel, name, outcome, f"{verdict}: {_evidence(validation, read_only)}{versions}")
