"""`cutlass-templates cache ...`. None of these imports torch."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from cutlass_templates import settings
from cutlass_templates.build import bundle
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.warm import upkeep

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base ** (1 + i)
    for suffix, base in (("b", 1000), ("ib", 1024))
    for i, prefix in enumerate("kmgt")
}

app = typer.Typer(help="Look after the cache, and ship it.", no_args_is_help=True)


def _amount(option: str, text: str | None, units: Mapping[str, int]) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", text.strip().lower())
    if not found or found[2] not in units:
        raise InvalidInputError(f"{option} is {text!r}; use a number and one of {', '.join(units)}")
    return float(found[1]) * units[found[2]]


@app.command("list")
def list_() -> None:
    """Print each problem with its winner, and the size of the cache."""
    for root in settings.cache_dirs():
        print(*upkeep.listing(root), sep="\n")


@app.command()
def verify() -> None:
    """Check every hash and record, and that each winner has its binary."""
    if faults := list(upkeep.faults()):
        print(*(f"error: {fault}" for fault in faults), sep="\n", file=sys.stderr)
        raise typer.Exit(1)
    print("The cache is sound.")


@app.command()
def prune(
    older_than: Annotated[str | None, typer.Option(help="Unused for this long, as in 30d.")] = None,
    max_size: Annotated[str | None, typer.Option(help="What to leave, as in 500MB.")] = None,
) -> None:
    """Remove entries by their last use, or down to a size."""
    limits = _amount("--older-than", older_than, _SECONDS), _amount("--max-size", max_size, _BYTES)
    if limits == (None, None):
        raise InvalidInputError("give --older-than, --max-size or both")
    gone = upkeep.prune(*limits)
    megabytes = gone.size_bytes / 1e6
    print(f"Removed {gone.binaries} binaries and {gone.problems} problems, {megabytes:.1f} MB.")


@app.command()
def export(file: Path) -> None:
    """Write one bundle, with the winners and the binaries that they need."""
    counts = bundle.export(file)
    print(f"Wrote {counts['binaries']} binaries and {counts['records']} records to {file}.")


@app.command("import")
def import_(file: Path) -> None:
    """Verify a bundle and merge it in. It is executable code: trust it as you would a wheel."""
    counts = bundle.unpack(file)
    print(
        f"Added {counts['binaries']} binaries and {counts['records']} records to "
        f"{settings.cache_dir()}, which had {counts['kept']} of the entries already."
    )
