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
    assert "stock is faster at 24x32x16 bf16 rc -> max" in up.notes[0]
    assert up.notes[1] == "cuBLAS is faster"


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
    assert "32x32 mm_plus_mm\n    stock\n    we have no kernel for it" in str(ct.report())
