"""Times our winner beside what stock would run in its place, and remembers the outcome."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch._inductor
from torch._guards import tracing
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from cutlass_templates import settings
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.stock import torch_function
from cutlass_templates.bench.timer import measure
from cutlass_templates.build import files
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import BuildError
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.tune import winners
from cutlass_templates.tune.judge import contender

#: The options of Inductor that decide how fast stock is.
_STOCK_OPTIONS = (
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_gemm_backends",
    "coordinate_descent_tuning",
)
_NESTED_OPTIONS = {
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
    "triton.cudagraphs": False,
    "freezing": False,
}


@dataclass(frozen=True)
class Outcome:
    ours_us: float
    stock_us: float

    @property
    def is_won(self) -> bool:
        return self.ours_us < self.stock_us

    def __str__(self) -> str:
        return f"ours {self.ours_us:.1f} us, stock {self.stock_us:.1f} us"


@contextlib.contextmanager
def real_tensors(device: torch.device) -> Iterator[None]:
    """Steps out of the compilation in progress, and leaves its random state as it was."""
    with (
        _disable_current_modes(),
        tracing(None),
        V.set_aot_compilation(False),
        V.set_real_inputs([]),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        yield


def compile_stock(problem: GemmProblem, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The problem as stock Inductor compiles it, under the options in force."""
    graph = make_fx(torch_function(problem), tracing_mode="fake")(*inputs)
    for node in graph.graph.nodes:
        node.meta.pop("val", None)  # these belong to a fake mode that Inductor does not share
    compiled: Callable[..., Any] = torch._inductor.compile(graph, list(inputs), _NESTED_OPTIONS)
    return compiled


class Race:
    """Against compiled stock for a fused region, and against cuBLAS for a plain GEMM."""

    def __init__(self, template: CUTLASSTemplate, device: torch.device, *, fused: bool) -> None:
        self._template = template
        self._device = device
        options = {name: getattr(config, name) for name in _STOCK_OPTIONS} if fused else None
        self._rival = {"torch": str(torch.__version__), "options": options}

    def run(self, ours: CUTLASSTemplateCaller) -> Outcome:
        subject = {"kernel": ours.name, "runtime_args": dict(ours.runtime_args), **self._rival}
        key = files.digest(subject)
        path = winners.folder(self._template) / f"race-{key}.json"

        def stored() -> Outcome | None:
            times = [(winners.read(path) or {}).get(name) for name in ("ours_us", "stock_us")]
            return Outcome(*times) if all(map(winners.is_time, times)) else None  # type: ignore[arg-type]

        if outcome := stored():
            return outcome
        if settings.frozen():
            raise BuildError(
                f"the cache has no race with stock, and {settings.PREFIX}FROZEN forbids timing"
            )
        with files.locked(files.digest(path.parent.name, key)):
            if (outcome := stored()) is None:
                outcome = self._measure(ours)
                winners.write(path, {**subject, **asdict(outcome)})
        return outcome

    def _measure(self, ours: CUTLASSTemplateCaller) -> Outcome:
        problem = self._template.problem
        sets = timing_sets(problem, self._device)
        is_fused = self._rival["options"] is not None
        stock = compile_stock(problem, sets[0]) if is_fused else torch_function(problem)
        times = measure({"ours": contender(ours), "stock": stock}, sets)
        return Outcome(float(times["ours"]), float(times["stock"]))
