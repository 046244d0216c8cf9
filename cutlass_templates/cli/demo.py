"""`cutlass-templates demo`: a small transformer MLP, on our kernels and on stock's."""

import torch
from torch import nn

from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.bench.timer import measure
from cutlass_templates.build import pool
from cutlass_templates.cli.doctor import has_hopper
from cutlass_templates.codegen.families import lineup
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.backend import backend
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import named_device

TOKENS, WIDTH, LAYERS = 8192, 768, 4
#: The benchmarker captures its own CUDA graph, for both sides alike.
MODE = "max-autotune-no-cudagraphs"


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.GELU("tanh"),
                nn.Linear(4 * WIDTH, WIDTH),
            )
            for _ in range(LAYERS)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + layer(x)
        return x


def run_demo() -> None:
    print(f"Model: {LAYERS} MLP blocks of width {WIDTH}, on {TOKENS} tokens, in bf16.")
    device = "cuda" if has_hopper() else "cpu"
    model = Model().to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, device=device)
    if has_hopper():
        _race(model, x)
    else:
        _build(model, x)


def _build(model: Model, x: torch.Tensor) -> None:
    print("There is no Hopper GPU here, so its kernels are built for an H100.")
    problems = dict.fromkeys(
        region.problem for region in survey.regions(survey.trace(model, x).graph)
    )
    callers = [lineup(problem, named_device("h100")).generate() for problem in problems]
    for caller, build in [(each, pool.submit(each.request._job)) for each in callers]:
        binary = build.result()
        print(f"\n{caller.name}: {caller.config}\n  {caller.request.problem}\n  {binary.path}")
    print(f"\nBuilt {len(callers)} kernels. Nothing was timed.")


def _race(model: Model, x: torch.Tensor) -> None:
    print(f"Compiling for {driver.resolve(None).name}. The first run tunes; later ones do not.")
    contenders = {
        "stock max-autotune": torch.compile(model, mode=MODE),
        "cutlass": torch.compile(model, backend=backend, mode=MODE),
    }
    with torch.no_grad():
        expected = model(x).float()
        errors = {
            name: (run(x) - expected).norm() / expected.norm() for name, run in contenders.items()
        }
        launches = ours_among(kernel_counts(lambda: contenders["cutlass"](x)))
    times = measure(contenders, [(x,), (x.clone(),)])
    print()
    for name, us in times.items():
        print(f"{name:<20} {us:8.1f} us   differs from eager by {errors[name]:.1e}")
    print(
        f"\n{times['stock max-autotune'] / times['cutlass']:.2f}x stock, with "
        f"{launches.total()} of {2 * LAYERS} GEMMs on our kernels ({', '.join(launches)})."
    )
