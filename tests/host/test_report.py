import torch
from torch import nn

import cutlass_templates as ct
from tests.host.stand_in import ints


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block()).bfloat16()
        self.head = nn.Linear(16, 8)

    def forward(self, x):
        return self.head(self.blocks(x).flip(0).float())


def compile_and_report(model):
    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(model, backend="cutlass")(ints(24, 16))
    return {each.module: each for each in ct.report(clear=True)}


def test_each_gemm_has_its_winner_or_its_reason(gpu):
    entries = compile_and_report(Model())
    up, down, head = (entries[x] for x in ("blocks.*.up", "blocks.*.down", "head"))
    assert len(entries) == 3
    assert (up.count, up.gemm, up.fused) == (2, "24x32x16 bf16 rc", "max(acc + x0[n], 0.0)")
    assert (up.ours_us, up.stock_us) == (1.0, 10.0)
    assert (down.count, down.fused, down.notes) == (2, None, ())
    assert [each.job.name for each in gpu.launches] == [up.kernel, down.kernel] * 2
    assert head.kernel is None
    assert "too small to repay" in str(head)
    assert not ct.report()


def test_a_loss_gives_both_times(gpu):
    gpu.ours_us = lambda *_: 12.5
    up = compile_and_report(Model())["blocks.*.up"]
    assert (up.kernel, up.fused, up.ours_us, up.stock_us) == (None, None, 12.5, 10.0)
    assert "the baseline is faster at 24x32x16 bf16 rc -> max" in up.notes[0]
    assert up.notes[1] == "we are no faster than cuBLAS"


def test_a_graph_from_inductors_cache_has_the_same_report(gpu):
    model = Model()
    cold = compile_and_report(model)
    gpu.ours_us = None  # a second race would fail
    assert compile_and_report(model) == cold


def test_backward_is_listed_once_it_has_run(gpu):
    result = torch.compile(Model().blocks, backend="cutlass")(ints(24, 16))
    assert "4 of 4 calls run on our kernels" in str(ct.report())
    result.sum().backward()
    assert sum(each.count for each in ct.report()) == len(gpu.launches) == 11


def test_a_kind_of_gemm_that_we_lack_is_listed(gpu):
    a = ints(32, 32)
    with torch._inductor.config.patch(max_autotune=True):
        torch.compile(lambda a, b: a @ b + b @ a, backend="cutlass")(a, a.T)
    assert "32x32 mm_plus_mm\n    baseline\n    we have no kernel for it" in str(ct.report())


def test_products_of_other_kinds_are_listed_once_with_their_modules(gpu):
    class Quantised(nn.Module):
        def forward(self, x, codes, scales):
            return torch._weight_int8pack_mm(x, codes, scales)

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.quantised = nn.Conv2d(4, 8, 3), Quantised()

        def forward(self, image, *rest):
            return self.convolution(image), self.quantised(*rest)

    inputs = torch.ones(1, 4, 5, 5), ints(4, 32), ints(8, 32, dtype=torch.int8), ints(8)
    with torch.no_grad():
        torch.compile(Mixed(), backend="cutlass")(*inputs)
    assert {(x.module, x.gemm, x.count, x.kernel) for x in ct.report()} == {
        ("convolution", "1x8x3x3 convolution", 1, None),
        ("quantised", "4x8 _weight_int8pack_mm", 1, None),
    }


def test_a_gemm_that_we_run_is_not_said_to_be_left(gpu, setting):
    def ours_us(task, against):
        if not task.problem.graph.is_identity:
            raise ct.CantImplementError("it has an epilogue")
        return 1.0

    gpu.ours_us = ours_us
    torch.compile(lambda a: (a @ a).relu(), backend="cutlass")(ints(16, 16))
    ((kernel, notes),) = [(x.kernel, x.notes) for x in ct.report()]
    assert kernel
    assert notes == ("a wider fusion was passed over, since it has an epilogue",)
