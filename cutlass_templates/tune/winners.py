"""Where records lie: `winners/<problem key>/`, and the buckets of sizes that share a winner.

The folder is named by the problem, the template's class and the GPU's model, which no release
changes. So a record stays within reach after the kernels or the search have moved on.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cutlass_templates import settings
from cutlass_templates.build import files
from cutlass_templates.codegen.canonical import canonical
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import Siblings

_FINE_BUCKETS_FROM = 256
WINNER = "[0-9a-f]" * 64 + ".json"

#: Records that the disk would not take.
_unsaved: dict[Path, dict[str, Any]] = {}


def subject_of(
    problem: GemmProblem, template_name: str, gpu: Device, siblings: Siblings
) -> dict[str, Any]:
    return {
        "problem": problem.to_json(),
        "template": template_name,
        "gpu": gpu.name,
        **({"siblings": canonical(siblings)} if siblings.sizes else {}),
    }


def subject(template: CUTLASSTemplate) -> dict[str, Any]:
    return subject_of(template.problem, template._stored_name, template.device, template._siblings)


def folder_of(subject: dict[str, Any]) -> Path:
    return Path("winners", files.digest(subject))


def folder(template: CUTLASSTemplate) -> Path:
    """Like every path here, it is from the root of a cache."""
    return folder_of(subject(template))


def read(path: Path) -> dict[str, Any] | None:
    """The record in the first cache that has it."""
    for place in (root / path for root in settings.cache_dirs()):
        if record := _unsaved.get(place) or files.read_record(place):
            files.mark_used(place)
            return record
    return None


def write(path: Path, record: dict[str, Any]) -> None:
    if not files.write_record(place := settings.cache_dir() / path, record):
        _unsaved[place] = record


def warn_damaged(path: Path) -> None:
    """For a record that `read` gave, whose values make no sense."""
    places = (root / path for root in settings.cache_dirs())
    files.warn_damaged(next(filter(Path.exists, places), path))


def listed(home: Path, pattern: str = WINNER) -> list[Path]:
    """The records of that folder, in any cache."""
    found = {x.name for root in settings.cache_dirs() for x in (root / home).glob(pattern)}
    own = settings.cache_dir() / home
    found |= {x.name for x in list(_unsaved) if x.parent == own and x.match(pattern)}
    return [home / name for name in sorted(found)]


def note_candidates(template: CUTLASSTemplate, names: Sequence[str]) -> None:
    """Says which binaries a problem needs while it has no winner, so that they are shipped."""
    write(folder(template) / "candidates.json", {**subject(template), "names": list(names)})


def bucket(size: int) -> int:
    """The largest size of this one's bucket: powers of two, and past 256 the halfway points too."""
    top = 1 << max(0, size - 1).bit_length()
    return top * 3 // 4 if top > _FINE_BUCKETS_FROM and size <= top * 3 // 4 else top


def _own_sizes(template: CUTLASSTemplate) -> dict[str, int]:
    sizes = template.problem.sizes()
    return {name: sizes[name] for name in ("batch", "m")}


def _with_sizes(template: CUTLASSTemplate, sizes: dict[str, int]) -> dict[str, Any]:
    own = subject(template)
    return own | {"problem": own["problem"] | sizes}


def _bucket_record(template: CUTLASSTemplate) -> tuple[Path, dict[str, Any]]:
    """Its path, and what it would hold if this problem's winner served the bucket."""
    own = _own_sizes(template)
    subject = _with_sizes(template, {name: bucket(size) for name, size in own.items()})
    return Path("winners", "buckets", f"{files.digest(subject)}.json"), subject | {"tuned_at": own}


def _bucket_owner(path: Path, template: CUTLASSTemplate) -> dict[str, int] | None:
    if (record := read(path)) is None:
        return None
    own = _own_sizes(template)
    sizes = {name: int(record["tuned_at"][name]) for name in own}
    if any(bucket(sizes[name]) != bucket(own[name]) for name in own):
        warn_damaged(path)
        return None
    return sizes


def claim_bucket(template: CUTLASSTemplate) -> None:
    """Use this winner for every M in its bucket, unless the bucket already has one."""
    path, record = _bucket_record(template)
    if not (
        (sizes := _bucket_owner(path, template)) and listed(folder_of(_with_sizes(template, sizes)))
    ):
        write(path, record)


def is_known(template: CUTLASSTemplate) -> bool:
    """Whether this problem, or another of its bucket, has been seen."""
    return bool(listed(folder(template)) or _bucket_owner(_bucket_record(template)[0], template))


def representative(template: CUTLASSTemplate) -> dict[str, int]:
    """The M and batch whose winner serves this problem.

    They are its own if it has been tuned, or is the first of its bucket to be seen. So a caller
    whose M keeps changing tunes a bounded number of times.
    """
    if listed(folder(template)):
        return _own_sizes(template)
    path, record = _bucket_record(template)
    if (sizes := _bucket_owner(path, template)) is None and not settings.frozen():
        with files.locked(path.stem):
            if (sizes := _bucket_owner(path, template)) is None:
                write(path, record)
    return sizes if sizes and template._shares_kernels_at(sizes) else _own_sizes(template)


def is_time(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value) and value > 0
