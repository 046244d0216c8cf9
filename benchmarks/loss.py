"""Times a language model's head with its loss, forward and backward, through `ct.compare`.

    python benchmarks/loss.py [CASE ...] [--quack]

The weights make a confident model, whose top logit is near 25.
"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor import config

import cutlass_templates as ct
from cutlass_templates.bench.timer import measure

#: Tokens, width and vocabulary.
CASES = {
    "narrow": (8192, 1024, 151936),
    "wide": (8192, 4096, 128256),
    "long": (32768, 2048, 128256),
}
LOGITS_STD = 5.5


def loss_of(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def draw(tokens: int, width: int, vocabulary: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, weight = torch.randn(tokens, width), torch.randn(vocabulary, width)
        floats = (x, weight * (LOGITS_STD / width**0.5))
        labels = torch.randint(vocabulary, (tokens,))
    return [*(each.bfloat16().requires_grad_() for each in floats), labels]


def beside_quack(inputs: list[torch.Tensor]) -> str:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    def stepping(function: Any) -> Any:
        @torch.enable_grad()
        def step(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> Any:
            leaves = [each.detach().requires_grad_() for each in (x, weight)]
            return torch.autograd.grad(function(*leaves, labels), leaves)

        return step

    functions = {"ours": ct.linear_cross_entropy, "QuACK": chunked_linear_cross_entropy}
    times = measure({name: stepping(each) for name, each in functions.items()}, [inputs])
    return f"ct.linear_cross_entropy {times['ours']:.0f} us, QuACK {times['QuACK']:.0f} us"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; the default is all")
    parser.add_argument("--quack", action="store_true", help="also time QuACK")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    for name in args.cases or CASES:
        inputs = draw(*CASES[name])
        tokens, _, vocabulary = CASES[name]
        is_huge = tokens * vocabulary >= 2**31  # Triton's GEMMs would fault on an address
        with config.patch({"max_autotune_gemm_backends": "ATEN"} if is_huge else {}):
            result = ct.compare(loss_of, *inputs)
        print(f"\n{name}: {'x'.join(map(str, CASES[name]))}", result, result.report, sep="\n")
        if args.quack:
            print(beside_quack(inputs), flush=True)


if __name__ == "__main__":
    main()
