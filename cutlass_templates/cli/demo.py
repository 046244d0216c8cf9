"""`cutlass-templates demo`: a small transformer MLP, on our kernels and on the baseline's."""

import torch
from torch import nn

from cutlass_templates.build import pool
from cutlass_templates.cli.doctor import has_hopper
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.comparison.compare_model import compare
from cutlass_templates.inductor import survey
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import named_device

TOKENS, WIDTH, LAYERS = 8192, 768, 4


class DemoModel(nn.Module):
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
    print(f"DemoModel: {LAYERS} MLP blocks of width {WIDTH}, on {TOKENS} tokens, in bf16.")
    device = "cuda" if has_hopper() else "cpu"
    model = DemoModel().to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, device=device)
    if has_hopper():
        _compare(model, x)
    else:
        _build(model, x)


def _build(model: DemoModel, x: torch.Tensor) -> None:
    print("There is no Hopper GPU here, so its kernels are built for an H100.")
    problems = dict.fromkeys(
        region.problem for region in survey.regions(survey.trace(model, x).graph)
    )
    callers = [candidate_families(problem, named_device("h100")).generate() for problem in problems]
    for caller, build in [(each, pool.submit(each.request._job)) for each in callers]:
        binary = build.result()
        print(f"\n{caller.name}: {caller.config}\n  {caller.request.problem}\n  {binary.path}")
    print(f"\nBuilt {len(callers)} kernels. Nothing was timed.")


def _compare(model: DemoModel, x: torch.Tensor) -> None:
    print(f"Compiling for {driver.resolve(None).name}. The first run tunes; later ones do not.")
    result = compare(model, x)
    print(result.report, result, sep="\n\n")
