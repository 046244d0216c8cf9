"""Users' winners on disk. They lie among the GEMMs', so they are shipped and pruned with them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cutlass_templates.build import files
from cutlass_templates.testing.identity import describe
from cutlass_templates.tune import winners
from cutlass_templates.tune.result import Candidate

Params = dict[str, Any]


def record_path(subject: Mapping[str, Any], configs: Sequence[Params]) -> Path:
    return Path("winners", files.digest(subject), f"{files.digest(describe(configs))}.json")


def load(path: Path, configs: Sequence[Params]) -> Params | None:
    """Nothing, if two of the configs look alike on disk."""
    if (record := winners.read(path)) is None:
        return None
    found = [x for x in configs if files.digest(describe(x)) == files.digest(record.get("best"))]
    if not found:
        winners.warn_damaged(path)
    return found[0] if len(found) == 1 else None


def save(path: Path, subject: Mapping[str, Any], ranking: Sequence[Candidate]) -> None:
    tried = [
        {
            "params": describe(each.config),
            "samples_us": each.time_us and list(each.time_us.samples_us),
            "rejection": each.rejection,
        }
        for each in ranking
    ]
    winners.write(path, {**subject, "best": tried[0]["params"], "tried": tried})
