"""`cutlass-templates warm`: reads a workload, has it warmed, and reports."""

import contextlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cutlass_templates import settings
from cutlass_templates.errors import CutlassTemplatesError, InvalidInputError
from cutlass_templates.spec.device import named_device
from cutlass_templates.workload.reader import Workload, read_workload

if TYPE_CHECKING:
    from cutlass_templates.warm.workers import Workers

INTERRUPTED = 130
_MAX_LISTED_CAUSES = 50
_MAX_LISTED_LINES = 10


def _workers(gpu: str | None, ray: str | None) -> "contextlib.AbstractContextManager[Workers]":
    if ray is None:
        from cutlass_templates.warm.workers import ThisMachine

        return contextlib.nullcontext(ThisMachine(gpu))
    if not importlib.util.find_spec("ray"):
        raise CutlassTemplatesError("--ray needs Ray: pip install ray")
    from cutlass_templates.warm.cluster import connected

    return connected(ray, gpu, settings.jobs())


class _Failure(NamedTuple):
    line: int
    cause: str
    #: The cause, behind the name of its row if that could be read.
    message: str


def _warm(
    workload: Workload, gpu: str | None, top: int | None, ray: str | None
) -> tuple[dict[str, Any], list[_Failure]]:
    from cutlass_templates.warm.run import Summary, warm

    if settings.frozen():
        raise InvalidInputError(f"{settings.PREFIX}FROZEN forbids building and tuning; unset it")
    summary, is_interrupted = Summary(), False
    # Ray and Inductor print notices, and stdout is for the result alone.
    with contextlib.redirect_stdout(sys.stderr), _workers(gpu, ray) as workers:
        doing = "Building and tuning" if workers.tuners else "Building, with no GPU to tune on,"
        print(f"{doing} for {workers.device.name} in {settings.cache_dir()}", file=sys.stderr)
        try:
            warm((row for _, row in workload.rows), workers, top, summary)
        except KeyboardInterrupt:
            is_interrupted = True
    failures = [
        _Failure(line, summary.failures[row], f"{row}: {summary.failures[row]}")
        for line, row in workload.rows
        if row in summary.failures
    ]
    work = {
        **{name: getattr(summary, name) for name in ("compiled", "cached", "tuned")},
        "kernels": [{"name": k, "path": v and str(v)} for k, v in summary.kernels.items()],
        "interrupted": is_interrupted,
    }
    return work, failures


def _print_failures(path: Path, failures: list[_Failure]) -> None:
    """Each cause once, since a missing compiler or a full disk fails every row."""
    by_cause: dict[str, list[_Failure]] = {}
    for each in failures:
        by_cause.setdefault(each.cause, []).append(each)
    groups = list(by_cause.values())
    for first, *others in groups[:_MAX_LISTED_CAUSES]:
        lines = ", ".join(str(each.line) for each in others[:_MAX_LISTED_LINES])
        more = f" and {len(others) - _MAX_LISTED_LINES} more" * (len(others) > _MAX_LISTED_LINES)
        also = f" (also {lines}{more})" if others else ""
        print(f"error: {path}, line {first.line}{also}: {first.message}", file=sys.stderr)
    if unlisted := sum(map(len, groups[_MAX_LISTED_CAUSES:])):
        print(f"error: {unlisted} more rows failed", file=sys.stderr)


def run_warm(
    path: Path, gpu: str | None, top: int | None, ray: str | None, dry_run: bool, as_json: bool
) -> int:
    """Returns the exit status."""
    if gpu is not None:
        named_device(gpu)
    workload = read_workload(path)
    if not workload.rows and not workload.errors:
        raise InvalidInputError(f"{path} has no rows")
    total = len(workload.rows) + len(workload.errors)
    work = {"compiled": 0, "cached": 0, "tuned": 0, "kernels": [], "interrupted": False}
    errors = [_Failure(line, cause, cause) for line, cause in workload.errors]
    if workload.rows and not dry_run:
        work, failed = _warm(workload, gpu, top, ray)
        errors = sorted([*errors, *failed])

    _print_failures(path, errors)
    if work["interrupted"]:
        print("Interrupted. Run it again to carry on from here.", file=sys.stderr)
    if as_json:
        problems = [row.to_fields() for _, row in workload.rows]
        failures = [{"line": each.line, "error": each.message} for each in errors]
        print(json.dumps({"problems": problems, **work, "failed": len(errors), "errors": failures}))
    else:
        distinct = len({row for _, row in workload.rows})
        done = "{compiled} kernels compiled, {cached} cached, {tuned} problems tuned".format(**work)
        print(
            f"{total} rows, {distinct} distinct: "
            f"{'nothing built' if dry_run else done}, {len(errors)} rows failed."
        )
    return INTERRUPTED if work["interrupted"] else int(bool(errors))
