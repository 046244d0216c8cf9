"""Weight-only quantised GEMMs beside bf16 cuBLAS and their peers, interleaved in one run.

    python benchmarks/quantized.py [WEIGHT ...] [--m M ...] [--formats FORMAT ...]
    python benchmarks/quantized.py --decode BATCH [--layers N]

Ours are `ct.gemm` on a `QuantizedWeight`. The int4 peers are torch's tinygemm and, where they are
installed, Humming and QuACK, all with groups of 128. Each result is checked first.
`--decode` runs a step of a torchao int4 Llama-3-8B through `ct.compare`.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable

import torch

import cutlass_templates as ct
from cutlass_templates.bench import timer
from cutlass_templates.runtime import driver

#: N and K.
WEIGHTS = {
    "llama_qkv": (6144, 4096),
    "llama_out": (4096, 4096),
    "llama_up": (14336, 4096),
    "llama_down": (4096, 14336),
    "qwen_qkv": (4096, 1024),
    "qwen_out": (1024, 2048),
    "qwen_up": (3072, 1024),
    "qwen_down": (1024, 3072),
}
GROUP = 128
#: Against the dense product. Rounding normal weights to 4 bits moves it by about a tenth.
MAX_ERROR = 0.15
#: tinygemm reads the weight again for each 16 rows, and would take most of the run beyond this.
MAX_TINYGEMM_ROWS = 64
PEERS = ("humming", "quack")

Linear = Callable[[torch.Tensor], torch.Tensor]


def tinygemm(weight: torch.Tensor) -> Linear:
    groups = weight.float().view(len(weight), -1, GROUP)
    scales = (groups.abs().amax(-1) / 7).bfloat16()
    codes = ((groups / scales[..., None]).round() + 8).flatten(1).byte()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, pairs)


def humming(weight: torch.Tensor) -> Linear:
    from humming.layer import HummingLayer

    form = {"dtype": "int4", "group_size": GROUP}
    layer = HummingLayer(*weight.shape, weight_config=form, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def quack(weight: torch.Tensor) -> Linear:
    from quack.gemm_w4 import decode_format, gemm_w4a16, prepare_w4_weight

    prepared = prepare_w4_weight(*decode_format("int4").quantize_reference(weight.float()), "int4")
    return lambda x: gemm_w4a16(x, *prepared, wformat="int4")


def ours(name: str) -> Callable[[torch.Tensor], Linear]:
    def prepare(weight: torch.Tensor) -> Linear:
        packed = ct.QuantizedWeight(weight.T, name)
        return lambda x: ct.gemm(x, packed)

    return prepare


def run(name: str, rows: list[int], formats: list[str]) -> list[dict[str, float]]:
    """Each contender has enough copies of the weight that it never finds one in L2."""
    n, k = WEIGHTS[name]
    makers = {"cublas": lambda weight: lambda x: x @ weight.T, "tinygemm": tinygemm}
    makers |= {x.__name__: x for x in (humming, quack) if importlib.util.find_spec(x.__name__)}
    makers |= {each: ours(each) for each in formats}
    weight = torch.randn(n, k, device="cuda").bfloat16() / k**0.5
    count = timer.set_count(n * k // 2, driver.resolve(None).l2_bytes)
    copies = {x: [make(weight.clone()) for _ in range(count)] for x, make in makers.items()}
    as_large = weight[: n // 4]  # as an int4 copy, which tells the timer how much a call reads
    results = []
    for m in rows:
        sets = [(torch.randn(m, k, device="cuda").bfloat16(), i, as_large) for i in range(count)]
        contenders = {
            key: lambda x, i, _, own=own: own[i](x)
            for key, own in copies.items()
            if key != "tinygemm" or m <= MAX_TINYGEMM_ROWS
        }
        expected = sets[0][0].float() @ weight.float().T
        for key, contender in contenders.items():
            if not (error := (contender(*sets[0]) - expected).norm() / expected.norm()) < MAX_ERROR:
                raise SystemExit(f"{key} is out by {error:.2f} on {name} at M = {m}")
        results.append(times := dict(timer.measure(contenders, sets)))
        cells = (f"{key} {us:.1f} µs ({times['cublas'] / us:.2f}x)" for key, us in times.items())
        print(f"{name} M={m}: {', '.join(cells)}", flush=True)
    return results


def decode(batch: int, layers: int) -> None:
    import zoo

    job = zoo.Job(lambda count: zoo.decode(zoo.LLAMA3, batch, count, bits=4))
    model, kwargs = job.on_gpu(layers)
    result = ct.compare(model, **kwargs)
    print(result, result.report, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("weights", nargs="*", help=f"of {', '.join(WEIGHTS)}; the default is all")
    parser.add_argument("--m", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--formats", nargs="+", default=["int4", "int8"])
    parser.add_argument("--decode", type=int, metavar="BATCH")
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    if unknown := set(args.weights) - WEIGHTS.keys():
        parser.error(f"there is no weight {', '.join(sorted(unknown))}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if args.decode:
        return decode(args.decode, args.layers)
    with torch.no_grad():
        results = [x for name in args.weights or WEIGHTS for x in run(name, args.m, args.formats)]
    peers = [each for each in PEERS if each in results[0]]
    if peers and "int4" in args.formats:
        mean = statistics.geometric_mean(
            min(x[each] for each in peers) / x["int4"] for x in results
        )
        print(f"int4 runs at {mean:.2f}x the faster of {' and '.join(peers)}, as a geometric mean")


if __name__ == "__main__":
    main()
