"""The store of winners: `winners/<problem key>/<candidates' identity>.json`.

The folder is named by the problem, the template's class and the GPU's model, which no release
changes. So a record stays within reach after the kernels or the search have moved on.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cutlass_templates import settings
from cutlass_templates.bench.timer import Timing
from cutlass_templates.build import files
from cutlass_templates.codegen.canonical import canonical
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.tune.result import AutotuneResult, Candidate

_FINE_BUCKETS_FROM = 256
_WINNER = "[0-9a-f]" * 64 + ".json"

#: Records that the disk would not take.
_unsaved: dict[Path, dict[str, Any]] = {}


def _subject(template: CUTLASSTemplate) -> dict[str, Any]:
    return {
        "problem": template.problem.to_json(),
        "template": template._stored_name,
        "gpu": template.device.name,
        **({"siblings": canonical(template._siblings)} if template._siblings.sizes else {}),
    }


def _folder_of(subject: dict[str, Any]) -> Path:
    return Path("winners", files.digest(subject))


def folder(template: CUTLASSTemplate) -> Path:
    """Like every path here, it is from the root of a cache."""
    return _folder_of(_subject(template))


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


def listed(home: Path, pattern: str = _WINNER) -> list[Path]:
    """The records of that folder, in any cache."""
    found = {x.name for root in settings.cache_dirs() for x in (root / home).glob(pattern)}
    return [home / name for name in sorted(found)]


def note_candidates(template: CUTLASSTemplate, names: Sequence[str]) -> None:
    """Says which binaries a problem needs while it has no winner, so that they are shipped."""
    write(folder(template) / "candidates.json", {**_subject(template), "names": list(names)})


def winner_path(template: CUTLASSTemplate, configs: Sequence[Any]) -> Path:
    search = canonical(template._search_identity(configs))
    return folder(template) / f"{files.digest(template._fingerprint, search)}.json"


def save(path: Path, template: CUTLASSTemplate, result: AutotuneResult) -> None:
    candidates = [
        {
            "config": canonical(each.config),
            "name": each.name,
            "runtime_args": canonical(each.runtime_args),
            "samples_us": None if each.time_us is None else list(each.time_us.samples_us),
            "rejection": each.rejection and each.rejection.partition("\n")[0],
        }
        for each in result.candidates
    ]
    write(path, {**_subject(template), "winner": candidates[0], "others": candidates[1:]})


def load(path: Path, template: CUTLASSTemplate, same_source: bool = True) -> AutotuneResult | None:
    """The stored result, unless its winner is no longer a kernel that the template would build."""
    if (record := read(path)) is None:
        return None
    known = {files.digest(canonical(config)): config for config in template._loadable_configs()}
    try:
        if files.digest(record["winner"]["config"]) not in known:
            return None
        candidates = tuple(
            Candidate(
                known.get(files.digest(each["config"]), each["config"]),
                each["name"],
                each["runtime_args"],
                Timing(each["samples_us"]) if each["samples_us"] else None,
                each["rejection"],
            )
            for each in (record["winner"], *record["others"])
        )
        winner = template.generate(candidates[0].config, **(candidates[0].runtime_args or {}))
    except (KeyError, TypeError, ValueError, CutlassTemplatesError):
        warn_damaged(path)
        return None
    if same_source and winner.name != candidates[0].name:
        return None
    return AutotuneResult(template.problem, winner, candidates, cached=True)


def load_any(template: CUTLASSTemplate) -> AutotuneResult | None:
    """A winner of any effort or release, for when tuning is not allowed."""
    paths = listed(folder(template))
    found = [x for path in paths if (x := load(path, template, same_source=False))]
    return max(
        found,
        key=lambda x: (x.winner.name == x.candidates[0].name, len(x.candidates)),
        default=None,
    )


def bucket(size: int) -> int:
    """The largest size of this one's bucket: powers of two, and past 256 the halfway points too."""
    top = 1 << max(0, size - 1).bit_length()
    return top * 3 // 4 if top > _FINE_BUCKETS_FROM and size <= top * 3 // 4 else top


def _own_sizes(template: CUTLASSTemplate) -> dict[str, int]:
    sizes = template.problem.sizes()
    return {name: sizes[name] for name in ("batch", "m")}


def _with_sizes(template: CUTLASSTemplate, sizes: dict[str, int]) -> dict[str, Any]:
    subject = _subject(template)
    return subject | {"problem": subject["problem"] | sizes}


def _bucket_record(template: CUTLASSTemplate) -> tuple[Path, dict[str, Any]]:
    """Its path, and what it would hold if this problem spoke for the bucket."""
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
    """Lets this problem's winner serve its bucket, unless another's does."""
    path, record = _bucket_record(template)
    if not (
        (sizes := _bucket_owner(path, template))
        and listed(_folder_of(_with_sizes(template, sizes)))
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
    if (sizes := _bucket_owner(path, template)) or settings.frozen():
        return sizes or _own_sizes(template)
    with files.locked(path.stem):
        if (sizes := _bucket_owner(path, template)) is None:
            write(path, record)
    return sizes or _own_sizes(template)


def is_time(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value) and value > 0
