import cutlass
import pytest
import torch
from cuda.bindings import driver as cu
from cutlass import cute
from cutlass.cute.runtime import from_dlpack, make_ptr

import cutlass_templates as ct
from cutlass_templates import interop, testing
from tests import conversions


@pytest.mark.parametrize(("src", "dst"), conversions.PAIRS, ids=conversions.pair_id)
def test_convert_is_exact(src, dst):
    conversions.assert_converts(src, dst, "cuda")


def test_as_tensor_shares_the_gpus_memory():
    owner = torch.zeros(24, device="cuda", dtype=torch.bfloat16)
    pointer = make_ptr(cutlass.BFloat16, owner.data_ptr() + 8, cutlass.AddressSpace.gmem)
    view = interop.as_tensor(pointer, (4, 5), torch.bfloat16).fill_(3)
    assert view.device == owner.device
    assert owner.tolist() == [0] * 4 + [3] * 20


@cute.kernel
def _widen_kernel(narrow: cute.Tensor, wide: cute.Tensor):
    row = cute.arch.thread_idx()[0]
    wide[row, None].store(narrow[row, None].load().to(wide.element_type))


@cute.jit
def _widen(narrow: cute.Tensor, wide: cute.Tensor):
    _widen_kernel(narrow, wide).launch(grid=(1, 1, 1), block=(cute.size(wide, [0]), 1, 1))


@pytest.mark.parametrize(
    ("kind", "wide_type"),
    [
        (cutlass.Float8E4M3FN, torch.float32),
        (cutlass.Int4, torch.int8),
    ],
    ids=str,
)
def test_a_dsl_kernel_reads_the_values_that_were_given(kind, wide_type):
    values = interop.create_and_permute_torch_tensor(
        (8, 32), kind, init_config=interop.RandomInitConfig(-8, 8)
    )
    narrow, backing = interop.cute_tensor_like(values, kind, False, assumed_align=16)
    wide = torch.zeros(8, 32, device="cuda", dtype=wide_type)
    _widen(narrow, from_dlpack(wide, assumed_align=16))
    assert backing.is_cuda
    assert torch.equal(wide.float().cpu(), values.float())


@pytest.mark.parametrize("is_mode0_major", [False, True])
@pytest.mark.parametrize("kind", [cutlass.TFloat32, cutlass.Float8E5M2, cutlass.Int4], ids=str)
def test_cute_tensor_like_keeps_layout_and_values(kind, is_mode0_major):
    values = interop.matrix(1, 6, 8, is_mode0_major, kind)
    tensor, backing = interop.cute_tensor_like(values, kind, True)
    assert tensor.element_type is kind
    assert interop.get_leading_dim(backing) == (0 if is_mode0_major else 1)
    assert tensor.dynamic_strides_mask == (int(not is_mode0_major), int(is_mode0_major), 1)
    back = torch.empty(6, 8, 1, device="cuda")
    testing.convert(tensor, back)
    assert torch.equal(back.cpu(), values.float())


def test_streams_are_torchs():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        streams = interop.current_stream(), interop.default_stream()
    assert all(isinstance(each, cu.CUstream) for each in streams)
    assert [int(each) for each in streams] == [side.cuda_stream, 0]


def test_hardware_info_agrees_with_torch():
    info, known = ct.HardwareInfo(), torch.cuda.get_device_properties(0)
    assert info.get_l2_cache_size_in_bytes() == known.L2_cache_size
    assert info.get_device_multiprocessor_count() == known.multi_processor_count
    clusters = {size: info.get_max_active_clusters(size) for size in range(1, 33)}
    print(clusters)
    assert clusters[1] == known.multi_processor_count
    assert all(0 < clusters[size] * size <= clusters[1] for size in range(1, 17))
    assert list(clusters.values()) == sorted(clusters.values(), reverse=True)
    with pytest.raises(ct.InvalidInputError, match="there is no GPU"):
        ct.HardwareInfo(torch.cuda.device_count())


def test_hardware_info_leaves_the_context_alone():
    torch.zeros(1, device="cuda")
    own = cu.cuCtxGetCurrent()[1]
    try:
        for context in (own, cu.CUcontext(0)):
            cu.cuCtxSetCurrent(context)
            assert ct.HardwareInfo().get_max_active_clusters(2)
            assert int(cu.cuCtxGetCurrent()[1]) == int(context)
    finally:
        cu.cuCtxSetCurrent(own)
