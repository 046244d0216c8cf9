"""What the records of the first release lack, worked out from what they hold.

They name no family, do not say which search made them, and have no artifact.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cutlass_templates.build import stored_jobs
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.template import CUTLASSTemplate, is_ours
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime.artifact import Artifact
from cutlass_templates.spec.launch import A_EDGE, EARLY_B, without_later_arguments
from cutlass_templates.spec.problem import GemmProblem

_TILE = {"tile_m", "tile_n", "cluster_m", "cluster_n"}
_CONFIG_FIELDS = {
    "cute": {*_TILE, "schedule", "swap_ab", "split_k"},
    "collective": {*_TILE, "kernel", "tile_k", "stages", "warps", "alignment_bytes"},
    "dsl": {*_TILE, "schedule", "swap_ab"},
    "gemv": {"warps", "columns", "unroll"},
}
_FAST_CANDIDATES, _DEFAULT_CANDIDATES = 6, 16

#: The parts of our sources that a launch must agree with: the fields of `Params`, the operands'
#: boxes and alignment, the tiles that make up the grid, the threads, and the shared memory.
_INTERFACE = re.compile(
    r"^struct Params \{$(?s:.*?)^static_assert.*|^OFFSETS = \{$(?s:.*?)^\}"
    r"|using (?:Lhs|Rhs|Layout\w) = .*|^    [lr]hs=.*"
    r"|\bk(?:Tile[MNK]|Cluster\w+|SplitK|Swapped|Grouped|Members|JoinRows) = .*"
    r"|\bk(?:ChunkCols|WorkspaceBytes|SmemBytes|Warps|Cols|Alignment) = .*"
    r"|^    (?:members|join_rows|chunk_cols|smem_bytes)=.*|__launch_bounds__.*|block=\(.*?\)",
    re.MULTILINE,
)
#: That release had no such fields, and its `Params` were today's less those.
_NEWER_FIELD = re.compile(
    rf"^  .* (?:{EARLY_B.name}|{A_EDGE});.*\n|(?<=^static_assert\(sizeof\(Params\) == )\d+", re.M
)
_PRINTED_EPILOGUE = re.compile(r"^CT_INLINE void epilogue\(.*?^\}$", re.MULTILINE | re.DOTALL)


def family(config: Any) -> str:
    fields = set(config) if isinstance(config, dict) else None
    return next((name for name, known in _CONFIG_FIELDS.items() if fields == known), "")


def effort(tried: int, is_timed: bool) -> str:
    """Any other count came from `warm --top`, whose winner stood for the default effort."""
    if not is_timed:
        return "none"
    if tried == _FAST_CANDIDATES:
        return "fast"
    return "max" if tried > _DEFAULT_CANDIDATES else "default"


def primary_family(tried: Sequence[str], ranked_today: Sequence[str], primary_today: str) -> str:
    """From the family of each config that was tried, and of each that today's search ranks.

    A short search may have ended before it reached the first config of its primary family.
    """
    is_alike = primary_today in tried or set(tried) == set(ranked_today[: len(tried)])
    return primary_today if is_alike else tried[0]


def unrounded(problem: GemmProblem) -> GemmProblem | None:
    """The problem that torch.compile then made of the same graph, if that is another one."""
    text, count = re.subn(r"\b(?:bf16|fp16)\(", "(", problem.epilogue or "")
    with contextlib.suppress(InvalidInputError):
        return replace(problem, epilogue=text) if count else None
    return None


def has_same_interface(old: str, new: str, template: CUTLASSTemplate) -> bool:
    """Whether the launch of the new source suits the binary of the old one."""
    if f"bool {EARLY_B.name};" in new:
        old, new = (_NEWER_FIELD.sub("", each) for each in (old, new))
    if is_ours(type(template)):
        return _INTERFACE.findall(old) == _INTERFACE.findall(new) != []
    # A user's launch may depend on anything in the source, and on headers that were not stored.
    bare = (re.sub("cutlass_[0-9a-f]{8}", "", _PRINTED_EPILOGUE.sub("", x)) for x in (old, new))
    return len(set(bare)) == 1 and not template.include_dirs


def artifact(name: str, today: CUTLASSTemplateCaller, template: CUTLASSTemplate) -> Artifact | None:
    """The binary of that name, with the launch that today's template gives the same config."""
    if (key := stored_jobs.key_of(name)) is None:
        return None
    found = replace(Artifact.of(today.request._job, today.request._launch), name=name, key=key)
    if not (job := found.job()) or not has_same_interface(job.source, today.source, template):
        return None
    is_newer = f"bool {EARLY_B.name};" in job.source
    return found if is_newer else replace(found, launch=without_later_arguments(found.launch))
