"""Runs real models on our backend beside stock max-autotune, interleaved in one run.

    python benchmarks/models.py [MODEL ...] [--layers N] [--json FILE]

The models have their real widths and random weights. It needs `transformers` and `timm`.
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import transformers

from cutlass_templates import log
from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.bench.timer import measure

#: The benchmarker captures its own CUDA graph, for both sides alike.
TIMED_MODE = "max-autotune-no-cudagraphs"
#: Ours may be this much further from an fp32 run than eager bf16 is.
MAX_ERROR_RATIO = 1.5
ACTIVATIONS = ("gelu", "tanh", "silu")

Case = tuple[torch.nn.Module, torch.Tensor]


class Hidden(torch.nn.Module):
    """A Hugging Face model, from tokens to its last hidden state."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).last_hidden_state


def language_model(config: Any, batch: int, tokens: int) -> Case:
    config.use_cache = False
    return Hidden(config), torch.randint(config.vocab_size, (batch, tokens))


def qwen3(layers: int | None) -> Any:
    return transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers or 28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
    )


MODELS: dict[str, Callable[[int | None], Case]] = {
    "gpt2": lambda layers: language_model(transformers.GPT2Config(n_layer=layers or 12), 16, 1024),
    "vit_l": lambda layers: (
        timm.create_model("vit_large_patch16_224", depth=layers or 24),
        torch.randn(64, 3, 224, 224),
    ),
    "qwen3_prefill": lambda layers: language_model(qwen3(layers), 8, 1024),
    "qwen3_decode": lambda layers: language_model(qwen3(layers), 16, 1),
}


@torch.no_grad()
def run_model(name: str, layers: int | None) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = MODELS[name](layers)
    for parameter in model.parameters():
        if not parameter.any():  # a bias of zeros would hide a bias that is never added
            parameter.normal_(std=0.02)
    model = model.eval().bfloat16()
    true = copy.deepcopy(model).float()(x.bfloat16().float() if x.is_floating_point() else x)
    x = x.bfloat16() if x.is_floating_point() else x

    runs = {
        "backend": torch.compile(model, backend="cutlass", mode=TIMED_MODE),
        "stock": torch.compile(model, mode=TIMED_MODE),
    }
    log.counters.clear()
    errors, compile_s = {}, {}
    for label, run in {**runs, "eager": model}.items():
        start = time.perf_counter()
        errors[label] = float((run(x) - true).norm() / true.norm())
        compile_s[label] = round(time.perf_counter() - start, 1)
    work = dict(log.counters)
    times = measure(runs, [(x,)], rounds=21)

    # The call that users write, with Inductor's own CUDA graphs: checked, and profiled.
    graphed = torch.compile(model, backend="cutlass", mode="max-autotune")
    for _ in range(3):
        errors["backend with CUDA graphs"] = float((graphed(x) - true).norm() / true.norm())
    if not max(errors.values()) <= MAX_ERROR_RATIO * errors["eager"]:
        raise SystemExit(f"{name} is wrong. Its errors against fp32 are {errors}")
    ours, stock = (kernel_counts(lambda run=run: run(x)) for run in (graphed, runs["stock"]))

    def activations(counts: dict[str, int]) -> int:
        return sum(
            n
            for kernel, n in counts.items()
            if kernel.startswith("triton_poi") and any(x in kernel for x in ACTIVATIONS)
        )

    return {
        "name": name,
        "us": {label: round(us, 1) for label, us in times.items()},
        "ratio": round(times["stock"] / times["backend"], 3),
        "error_against_fp32": {label: round(error, 5) for label, error in errors.items()},
        "our_kernels": dict(ours_among(ours)),
        "separate_activation_kernels": {"backend": activations(ours), "stock": activations(stock)},
        "first_call_s": compile_s,
        "our_work": work,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; the default is all")
    parser.add_argument("--layers", type=int, help="the default is each model's full depth")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to time on")

    setup = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(setup)
    results = []
    for name in args.models or MODELS:
        results.append(run_model(name, args.layers))
        print(
            f"\n{name}",
            *(f"  {k}: {v}" for k, v in list(results[-1].items())[1:]),
            sep="\n",
            flush=True,
        )
        if args.json:
            args.json.write_text(json.dumps({"setup": setup, "models": results}, indent=2))


if __name__ == "__main__":
    main()
