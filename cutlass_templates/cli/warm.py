"""`cutlass-templates warm`: reads a workload, has it warmed, and reports."""

import contextlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutlass_templates import settings
from cutlass_templates.errors import CutlassTemplatesError, InvalidInputError
from cutlass_templates.spec.device import named_device
from cutlass_templates.workload.reader import Workload, read_workload

if TYPE_CHECKING:
    from cutlass_templates.warm.workers import Workers

INTERRUPTED = 130
_MAX_LISTED_FAILURES = 50


def _workers(gpu: str | None, ray: str | None) -> "contextlib.AbstractContextManager[Workers]":
    if ray is None:
        from cutlass_templates.warm.workers import ThisMachine

        return contextlib.nullcontext(ThisMachine(gpu))
    if not importlib.util.find_spec("ray"):
        raise CutlassTemplatesError("--ray needs Ray: pip install ray")
    from cutlass_templates.warm.cluster import connected

    return connected(ray, gpu, settings.jobs())


def _warm(workload: Workload, gpu: str | None, top: int | None, ray: str | None) -> dict[str, Any]:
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
    workload.errors.extend(
        (line, f"{row}: {summary.failures[row]}")
        for line, row in workload.rows
        if row in summary.failures
    )
    return {
        **{name: getattr(summary, name) for name in ("compiled", "cached", "tuned")},
        "kernels": [{"name": k, "path": v and str(v)} for k, v in summary.kernels.items()],
        "interrupted": is_interrupted,
    }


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
    if workload.rows and not dry_run:
        work = _warm(workload, gpu, top, ray)

    errors = sorted(workload.errors)
    for line, cause in errors[:_MAX_LISTED_FAILURES]:
        print(f"error: {path}, line {line}: {cause}", file=sys.stderr)
    if len(errors) > _MAX_LISTED_FAILURES:
        print(f"error: {len(errors) - _MAX_LISTED_FAILURES} more rows failed", file=sys.stderr)
    if work["interrupted"]:
        print("Interrupted. Run it again to carry on from here.", file=sys.stderr)
    if as_json:
        problems = [row.to_fields() for _, row in workload.rows]
        failures = [{"line": line, "error": cause} for line, cause in errors]
        print(json.dumps({"problems": problems, **work, "failed": len(errors), "errors": failures}))
    else:
        distinct = len({row for _, row in workload.rows})
        done = "{compiled} kernels compiled, {cached} cached, {tuned} problems tuned".format(**work)
        print(
            f"{total} rows, {distinct} distinct: "
            f"{'nothing built' if dry_run else done}, {len(errors)} rows failed."
        )
    return INTERRUPTED if work["interrupted"] else int(bool(errors))
