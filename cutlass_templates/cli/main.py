"""The commands, and how their errors reach the terminal.

Each imports what it needs when it runs, so that `--help` does not wait for torch.
"""

import contextlib
import errno
import io
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from cutlass_templates import settings
from cutlass_templates.cli import cache
from cutlass_templates.cli.warm import run_warm
from cutlass_templates.errors import CutlassTemplatesError, InvalidInputError
from cutlass_templates.spec.device import NAMED_DEVICES, named_device
from cutlass_templates.spec.problem import GemmProblem

_Family = Annotated[
    str | None,
    typer.Option(help="Use only this family: cute, say, or a template's class."),
]

#: With no file's name, these come from writing to a stream.
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE, errno.EBADF, errno.EIO)

app = typer.Typer(
    help="Tuned CuTe GEMM kernels for PyTorch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cache.app, name="cache")


@app.command()
def demo() -> None:
    """Compile a small model and time it beside the baseline. With no GPU, only build kernels."""
    from cutlass_templates.cli.demo import run_demo

    run_demo()


@app.command()
def doctor() -> None:
    """Check the toolchain, the GPU and the cache, and build a kernel."""
    from cutlass_templates.cli.doctor import run_doctor

    if not run_doctor():
        raise typer.Exit(1)


@app.command()
def render(
    shape: Annotated[str, typer.Argument(metavar="MxNxK", help="Such as 4096x4096x1024.")],
    dtype: Annotated[str, typer.Option(help="The type of A and B.")] = "bf16",
    layout: Annotated[str, typer.Option(help="A then B: r is row-major, c column-major.")] = "rc",
    epilogue: Annotated[str | None, typer.Option(help='Such as "gelu(acc + bias[n])".')] = None,
    gpu: Annotated[str, typer.Option(help=f"One of {', '.join(NAMED_DEVICES)}.")] = "h100",
    family: _Family = None,
) -> None:
    """Print the source of the kernel that the cost model ranks first."""
    if not (sizes := re.fullmatch(r"(\d{1,18})x(\d{1,18})x(\d{1,18})", shape.strip().lower())):
        raise InvalidInputError(f"the shape must be MxNxK, as in 4096x4096x1024, not {shape!r}")
    m, n, k = map(int, sizes.groups())
    problem = GemmProblem(m, n, k, dtype, layout, epilogue).with_usual_types()

    from cutlass_templates.codegen.families.registry import candidate_families, families

    with settings.overridden(FAMILY=family or ",".join(settings.families() or families())):
        print(candidate_families(problem, named_device(gpu)).generate().source, end="")


@app.command()
def warm(
    workload: Annotated[Path, typer.Argument(help="A CSV or JSON Lines file of problems.")],
    gpu: Annotated[
        str | None, typer.Option(help="The default is the one at hand, or h100.")
    ] = None,
    family: _Family = None,
    top: Annotated[int | None, typer.Option(min=1, help="Configs for each problem.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Parallel builds.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use a Ray cluster.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only read the file.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Build a workload's kernels and, if the GPU is at hand, tune them."""
    given = {"JOBS": jobs, "FAMILY": family}
    with settings.overridden(**{name: str(value) for name, value in given.items() if value}):
        settings.check()  # a bad value is one error, and not one for each row
        if settings.families():
            from cutlass_templates.codegen.families.registry import named_families

            named_families()
        raise typer.Exit(run_warm(workload, gpu, top, ray, dry_run, as_json))


def _run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not suit the encoding
    try:
        app(prog_name="cutlass-templates")
    finally:
        print(end="", flush=True)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS and not error.filename:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python would fail again on what is buffered, as it exits
        return f"cannot write the output: {error.strerror}"
    return "out of memory" if isinstance(error, MemoryError) else str(error)


def main() -> None:
    try:
        _run()
    except (CutlassTemplatesError, OSError, MemoryError) as error:
        print(f"error: {_cause(error)}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
