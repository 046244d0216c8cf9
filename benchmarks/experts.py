"""Runs transformers' mixture-of-experts layers, at their real sizes, through `ct.compare`.

    python benchmarks/experts.py [MODEL ...] [--steps STEP ...] [--sonic]

A forward pass and a training step have 8192 tokens. A decode step takes each token's experts
through `bmm`, as `generate()` does. `--sonic` also times SonicMoE's layer of the same size.
"""

import argparse
import importlib
from functools import partial
from typing import Any

import torch
import transformers
from zoo import settled

import cutlass_templates as ct
from cutlass_templates.bench import timer

#: The layer's class, and its config: Qwen3-30B-A3B, Mixtral-8x7B and gpt-oss-20b.
MODELS = {
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", transformers.Qwen3MoeConfig),
    "mixtral": ("MixtralSparseMoeBlock", transformers.MixtralConfig),
    "gpt_oss": ("GptOssMLP", partial(transformers.GptOssConfig, num_local_experts=32)),
}
#: The batch and the tokens.
STEPS = {"forward": (4, 2048), "training": (4, 2048), "decode_1": (1, 1), "decode_8": (8, 1)}


def build(name: str, step: str) -> tuple[Any, torch.Tensor]:
    class_name, config = MODELS[name]
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    config = config(experts_implementation="batched_mm" if "decode" in step else "grouped_mm")
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = getattr(module, class_name)(config)
        x = torch.randn(*STEPS[step], config.hidden_size).bfloat16()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return settled(layer).train(step == "training"), x.requires_grad_(step == "training")


def beside_sonic(layer: Any, x: torch.Tensor) -> str:
    import sonicmoe
    from sonicmoe.enums import ActivationType

    experts, width, inner = layer.experts.down_proj.shape
    sizes = (experts, layer.gate.top_k, width, inner)
    sonic = sonicmoe.MoE(*sizes, ActivationType.SWIGLU, add_bias=False, std=0.02).to(x)
    ours = torch.compile(layer, backend="cutlass", mode="max-autotune-no-cudagraphs")

    def step(module: Any, forward: Any) -> Any:
        with torch.set_grad_enabled(layer.training):
            y = forward(x)
        return y.requires_grad and torch.autograd.grad(y, [x, *module.parameters()], x.detach())

    steps = {
        "ours": partial(step, layer, ours),
        "SonicMoE": partial(
            step, sonic, lambda x: sonic(x, is_inference_mode=not layer.training)[0]
        ),
    }
    for each in steps.values():
        each()
    replays = timer.capture_steps(steps, lambda: None)
    times = timer.measure_steps(replays, lambda: None, are_graphs=True)
    return ", ".join(f"{name} {us:.0f} us" for name, us in times.items())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; the default is all")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--sonic", action="store_true", help="also time SonicMoE")
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    for name in args.models or MODELS:
        for step in args.steps:
            layer, x = build(name, step)
            result = ct.compare(layer, x)
            print(f"\n{name}, {step}", result, result.report, sep="\n", flush=True)
            if args.sonic and name != "gpt_oss" and "decode" not in step:
                print(beside_sonic(layer, x), flush=True)


if __name__ == "__main__":
    main()
