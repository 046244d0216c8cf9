"""`Head`: what a linear layer and its cross-entropy compute, and the kernels that this takes."""

import json
import math
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import torch

from cutlass_templates.errors import require
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.launch import ceil_div, round_up
from cutlass_templates.spec.problem import GemmProblem

#: The bf16 values in 16 bytes, on which TMA and cuBLAS's fastest kernels need rows to start.
ALIGNMENT = 8
#: The most logits that a chunk holds: 4096 tokens of a vocabulary of 160K.
CHUNK_LOGITS = 2**29 + 2**27
#: Computing them again costs a fourth GEMM, so up to this many are kept for a per-token gradient.
KEPT_LOGITS = 2**31
#: The kernel compares columns with labels in fp32.
_MAX_VOCABULARY = 2**24
#: One kernel serves every size. It is tuned on enough tiles to fill many waves.
_TUNED_TOKENS, _TUNED_VOCABULARY = 2048, 2**15
_TILE_ROWS = 128
#: A chunk's tokens are the depth of the GEMM for the weight's gradient.
_TUNED_DEPTH = 4096

#: When the gradients are computed, and from what:
#: - "summed": in the forward pass. Only the sum of the losses is read, so they scale with it.
#: - "kept": in the backward pass, from the exponentials of all the tokens.
#: - "recomputed": in the backward pass, which computes the exponentials again.
Method = Literal["none", "summed", "kept", "recomputed"]


@dataclass(frozen=True, kw_only=True)
class Head:
    vocabulary: int
    width: int
    has_bias: bool = False
    #: The logits are `scale * y`, or `cap * tanh(scale * y)`, where y is the linear layer's result.
    scale: float = 1.0
    cap: float | None = None
    ignore_index: int = -100
    #: Whether the result is the sum over the tokens, and not each token's loss.
    is_summed: bool = True
    #: Whether x, the weight and the bias need gradients.
    trains: tuple[bool, ...] = (False, False, False)
    #: Whether a per-token gradient computes the exponentials again, so that none are kept.
    recomputes: bool = False
    #: The type of the logits, if they are a result too.
    logits_dtype: str | None = None
    #: Whether one chunk's GEMM for the weight's gradient waits for the backward pass. There its
    #: epilogue scales and rounds the whole gradient, which would otherwise take a pass of its own.
    defers: bool = False

    def require_kernel(self) -> None:
        require(self.width and self.width % ALIGNMENT == 0, "its width is no multiple of 8")
        require(1 < self.vocabulary <= _MAX_VOCABULARY, "its vocabulary is not from 2 to 2^24")
        require(math.isfinite(self.gain), "its logits' scale is not finite")

    @property
    def method(self) -> Method:
        if not any(self.trains):
            return "none"
        return "summed" if self.is_summed else "recomputed" if self.recomputes else "kept"

    @property
    def padded_vocabulary(self) -> int:
        return round_up(self.vocabulary, ALIGNMENT)

    @property
    def trained_columns(self) -> int:
        """Those of the parameters' gradient: the weight's, and then the bias's, which is padded."""
        return self.width * self.trains[1] + ALIGNMENT * self.trains[2]

    @property
    def chunk_tokens(self) -> int:
        return max(1, CHUNK_LOGITS // self.vocabulary // _TILE_ROWS) * _TILE_ROWS

    @property
    def can_defer(self) -> bool:
        """A bias's gradient is summed from columns that must stay in fp32."""
        return self.is_summed and self.trains[1:] == (True, False)

    def gains_by_deferring(self, tokens: int, weight_dtype: torch.dtype) -> bool:
        """The fp32 sum that the epilogue reads comes free only from an earlier chunk."""
        return (
            self.can_defer and weight_dtype == torch.bfloat16 and bool(tokens > self.chunk_tokens)
        )

    def chunk_size(self, tokens: Any) -> Any:
        """That of all chunks but the last, which is nearly as large. `tokens` may be symbolic."""
        count = torch.sym_max(1, ceil_div(tokens, self.chunk_tokens))
        return torch.sym_min(tokens, round_up(ceil_div(tokens, count), _TILE_ROWS))

    def chunks(self, tokens: int) -> list[slice]:
        """With no tokens, there is one."""
        if self.method == "kept" or not tokens:
            return [slice(0, tokens)]
        size = self.chunk_size(tokens)
        return [slice(first, first + size) for first in range(0, tokens, size)]

    def logits(self, y: torch.Tensor) -> torch.Tensor:
        scaled = y if self.scale == 1 else y * self.scale
        return scaled if self.cap is None else scaled.tanh() * self.cap

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        """Their derivative by y, less the constant `gain`."""
        return 1.0 if self.cap is None else 1 - (logits / self.cap).square()

    @property
    def gain(self) -> float:
        return self.scale * (self.cap or 1)

    @property
    def epilogue(self) -> str:
        """Gives three values a token, then any exponentials, then any logits.

        Where `is_needed` is false, nothing reads them, and the kernel may return at once.
        """
        y = "bf16(acc + bias[n])" if self.has_bias else "bf16(acc)"
        scaled = y if self.scale == 1 else f"{y} * {self.scale!r}"
        steps = [f"z = {scaled}"]
        if self.cap is not None:
            steps = [f"t = tanh({scaled})", f"z = t * {self.cap!r}"]
        steps += [
            "hit = (column[n] == label[m]) & is_needed",
            "other = where(hit, -inf, z)",
            f"e = exp2_ftz((other - shift[m]) * {math.log2(math.e)!r})",
        ]
        results = ["sum(e, n)", "amax(other, n)", "sum(where(hit, z, 0.0), n)"]
        results += ["e" if self.cap is None else "e * (1.0 - t * t)"] * any(self.trains)
        results += ["z"] * bool(self.logits_dtype)
        return "; ".join([*steps, ", ".join(results)])

    @property
    def task(self) -> Task:
        columns = min(self.vocabulary, _TUNED_VOCABULARY + self.vocabulary % ALIGNMENT)
        matrices = ["bf16"] * any(self.trains) + [self.logits_dtype] * bool(self.logits_dtype)
        vectors = dict.fromkeys(("column", "label", "shift"), "fp32")
        problem = GemmProblem(
            _TUNED_TOKENS,
            columns,
            self.width,
            epilogue=self.epilogue,
            out_dtype=["fp32"] * 3 + matrices,
            input_dtypes=vectors | {"is_needed": "bool"},
        )
        return Task(problem)

    def _gradient_task(self, epilogue: str | None, out_dtype: str, *inputs: str) -> Task:
        problem = GemmProblem(
            min(self.padded_vocabulary, _TUNED_VOCABULARY),
            self.trained_columns,
            _TUNED_DEPTH,
            layout="cr",
            epilogue=epilogue,
            out_dtype=out_dtype,
            input_dtypes=dict.fromkeys(inputs, "fp32"),
        )
        return Task(problem)

    @property
    def gradient_tasks(self) -> list[Task]:
        """For the parameters: a first chunk's GEMM, a later one's, and any deferred one."""
        if not self.trained_columns:
            return []
        return [
            self._gradient_task(None, "fp32"),
            self._gradient_task("acc + total[m,n]", "fp32", "total"),
            self._gradient_task("(acc + total[m,n]) * scale", "bf16", "total", "scale"),
        ][: 2 + self.defers]

    @property
    def tasks(self) -> list[Task]:
        return [self.task, *self.gradient_tasks]

    @property
    def text(self) -> str:
        """cpp_wrapper puts it between double quotes as it is."""
        return json.dumps(asdict(self), separators=(",", ":")).replace('"', "'")

    @staticmethod
    @cache
    def parse(text: str) -> "Head":
        fields: dict[str, Any] = json.loads(text.replace("'", '"'))
        fields["trains"] = tuple(fields["trains"])
        return Head(**fields)


class Specs(NamedTuple):
    """Those of a head's `tasks`."""

    softmax: str
    first: str = ""
    later: str = ""
    deferred: str = ""

    @property
    def text(self) -> str:
        """An operator takes no list of strings. A line break would end a comment of Inductor's."""
        return "\t".join(self)

    @staticmethod
    @cache
    def parse(text: str) -> "Specs":
        return Specs(*text.split("\t"))
