"""torch's own samples of its matrix products, through the backend, with our kernels forced."""

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.runtime.program import Plan

DEVICE = "cuda"
#: How many samples of each must run on our kernels. Inductor turns a product with a vector, or
#: with K = 1, into a reduction, and we leave empty products to it.
LEAST_OURS = {"mm": 1, "addmm": 8, "bmm": 1, "baddbmm": 6, "matmul": 5, "nn.functional.linear": 10}
REASONS = ("it is empty", "Inductor computes it as a sum")


@pytest.fixture(scope="module")
def operations():
    pytest.importorskip("expecttest")
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():  # the import freezes the flags
        from torch.testing._internal.common_methods_invocations import op_db
    return [each for each in op_db if each.name in LEAST_OURS]


def is_right(found, operation, inputs, options):
    """Within two roundings of the sum of the terms' sizes, and what fp32 loses in such a sum."""
    wide = [each.double() for each in inputs]
    expected = operation(*wide, **options)
    size = operation(*map(abs, wide), **{name: abs(x) for name, x in options.items()})
    bound = (torch.finfo(inputs[0].dtype).eps + 2**-20) * size + 2**-24
    is_alike = (found.shape, found.dtype) == (expected.shape, inputs[0].dtype)
    return is_alike and bool(((found - expected).abs() <= bound).all())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_samples_match_fp64(dtype, operations, setting, monkeypatch, record_property):
    setting("FORCE", 1)
    named = [(op, each) for op in operations for each in op.sample_inputs(DEVICE, dtype)]
    samples = [(op.op, (each.input, *each.args), each.kwargs) for op, each in named]

    @torch.compile(backend="cutlass", fullgraph=True)
    def run():
        return [operation(*inputs, **options) for operation, inputs, options in samples]

    def wrong():
        triples = zip(run(), samples, named, strict=True)
        return [name for found, sample, name in triples if not is_right(found, *sample)]

    ct.report(clear=True)
    assert not [f"{op.name}: {each}" for op, each in wrong()]
    for entry in ct.report():
        assert entry.kernel or any(reason in str(entry.notes) for reason in REASONS), entry

    # The samples that go wrong once our kernels do are those that ran on them.
    real = Plan.__call__
    monkeypatch.setattr(Plan, "__call__", lambda *x, **y: [z.neg_() for z in real(*x, **y)])
    ours = [op.name for op, _ in wrong()]
    counts = {name: ours.count(name) for name in LEAST_OURS}
    assert all(counts[name] >= least for name, least in LEAST_OURS.items()), counts
    record_property("OpInfo samples matched fp64", len(samples))
    record_property("OpInfo samples ran on our kernels", len(ours))
