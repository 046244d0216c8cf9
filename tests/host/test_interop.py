"""The memory here is the host's. tests/gpu/test_interop.py does the same on a GPU."""

import cutlass
import pytest
import torch
from cutlass.cute.runtime import from_dlpack, make_ptr

import cutlass_templates as ct
from cutlass_templates import interop, testing
from cutlass_templates.interop import TensorInitType as Init
from tests import conversions


@pytest.mark.parametrize(("src", "dst"), conversions.PAIRS, ids=conversions.pair_id)
def test_convert_is_exact(src, dst):
    conversions.assert_converts(src, dst, "cpu")


def test_torchs_packed_fp4_counts_two_values_a_byte():
    packed = torch.zeros(1, 2, dtype=torch.uint8)
    testing.convert(torch.tensor([[0.5, -6, 2.5, 9]]), packed.view(torch.float4_e2m1fn_x2))
    assert packed.tolist() == [[0xF1, 0x74]]
    testing.convert(from_dlpack(packed.view(torch.float4_e2m1fn_x2)), back := torch.zeros(1, 4))
    assert back.tolist() == [[0.5, -6, 2, 6]]


def test_convert_leaves_the_gaps_of_a_padded_tensor():
    memory = torch.full((3, 8), 0x55, dtype=torch.uint8)
    testing.convert(torch.ones(3, 4), conversions.as_cute(memory[:, :4], cutlass.Int4))
    assert memory.flatten().tolist() == [0x11, 0x11, 0x55, 0x55] * 3 + [0x55] * 12


def int4(backing):
    return conversions.as_cute(backing.byte(), cutlass.Int4)


@pytest.mark.parametrize(
    ("shape", "dst", "message"),
    [
        ((4, 3), int4(torch.zeros(4, 3)), "cannot be packed"),
        ((4, 2), int4(torch.zeros(4, 3, dtype=torch.uint8)[:, :2]), "cannot be packed"),
        ((4,), int4(torch.zeros(8, dtype=torch.uint8)[::2]), "cannot be packed"),
        ((4, 2), torch.zeros(2, 4), r"src has shape \(4, 2\), but dst has \(2, 4\)"),
        ((4, 2), torch.zeros(2).expand(4, 2), "stride of 0"),
        ((4,), torch.zeros(4, device="meta"), "dst is on meta"),
        ((4,), [0] * 4, "not list"),
    ],
)
def test_convert_refuses_what_it_cannot_do(shape, dst, message):
    with pytest.raises(ct.InvalidInputError, match=message):
        testing.convert(torch.ones(shape), dst)


def test_dtype_agrees_with_what_the_dsl_makes_of_a_torch_tensor():
    names = "Float64 Float32 Float16 BFloat16 Float8E4M3FN Float8E5M2 Float8E8M0FNU Float4E2M1FN"
    for name in f"{names} Int8 Int16 Int32 Int64 Uint8 Uint16 Uint32 Uint64 Boolean".split():
        kind = getattr(cutlass, name)
        assert from_dlpack(torch.empty(4, dtype=interop.dtype(kind))).element_type is kind
    assert interop.dtype(cutlass.TFloat32) is torch.float32
    with pytest.raises(ct.InvalidInputError, match="no type for Int4"):
        interop.dtype(cutlass.Int4)


def test_as_tensor_shares_memory():
    owner = torch.zeros(8)
    interop.as_tensor(owner.data_ptr() + 8, (2, 2), torch.float32).fill_(1)
    interop.as_tensor(make_ptr(cutlass.Float32, owner.data_ptr()), (), cutlass.Float32).fill_(2)
    assert owner.tolist() == [2, 0, 1, 1, 1, 1, 0, 0]
    for pointer, shape in ((0, (1,)), (None, (1,)), (owner.data_ptr() + 1, (1,)), (8, (-1,))):
        with pytest.raises(ct.InvalidInputError):
            interop.as_tensor(pointer, shape, torch.float32)


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((4, 8), (8, 1), 1),
        ((4, 8), (1, 4), 0),
        ((4, 1), (1, 1), 0),
        ((1, 8, 1), (1, 1, 1), 1),
        ((4, 1), (2, 1), 1),
        ((1, 1), (1, 1), 1),
        ((4, 4), (8, 2), None),
    ],
)
def test_leading_dim(shape, strides, expected):
    assert interop.get_leading_dim(torch.empty_strided(shape, strides)) == expected


@pytest.mark.parametrize(("is_mode0_major", "strides"), [(True, (1, 3, 15)), (False, (5, 1, 15))])
def test_a_matrix_has_its_major_mode_contiguous(is_mode0_major, strides):
    made = interop.matrix(2, 3, 5, is_mode0_major, cutlass.Float8E4M3FN)
    assert (made.shape, made.stride(), made.dtype) == ((3, 5, 2), strides, torch.float8_e4m3fn)


def filled(dtype, *init):
    torch.manual_seed(0)
    return interop.create_and_permute_torch_tensor((100, 200), dtype, (1, 0), *init)


def test_each_way_to_fill_a_tensor():
    assert filled(torch.int8, Init.SKIP).stride() == (1, 200)
    assert (filled(torch.float16, Init.SCALAR, interop.ScalarInitConfig(1.5)) == 1.5).all()
    uniform = filled(torch.float32, Init.RANDOM, interop.RandomInitConfig(3, 5))
    assert 3 <= uniform.min() < 3.01 and 4.99 < uniform.max() <= 5
    assert filled(torch.int32).unique().tolist() == [-2, -1, 0, 1]
    assert filled(torch.uint8).unique().tolist() == [0, 1]
    assert filled(cutlass.Float4E2M1FN).abs().unique().tolist() == [0, 0.5, 1, 1.5, 2]
    normal = filled(torch.float32, Init.GAUSSIAN, interop.GaussianInitConfig(1, 2, scale=10))
    assert (normal.mean(), normal.std()) == pytest.approx((10, 20), abs=0.5)
    with pytest.raises(ct.InvalidInputError, match="is not the config of"):
        filled(torch.float32, Init.GAUSSIAN, interop.ScalarInitConfig())
    with pytest.raises(ct.InvalidInputError, match="holds no value"):
        filled(torch.uint8, Init.RANDOM, interop.RandomInitConfig(-5, 0))


def test_convert_cute_tensor_retypes_and_fills():
    backing = torch.zeros(4, 2, dtype=torch.int8).T
    values = torch.tensor([[1.0, 2, 3, 4], [-1, -2, -3, -4]])
    tensor = interop.convert_cute_tensor(values, from_dlpack(backing), cutlass.Float4E2M1FN)
    assert (tensor.element_type, tensor.dynamic_strides_mask) == (cutlass.Float4E2M1FN, (0, 1))
    assert backing.T.flatten().view(torch.uint8).tolist() == [0xA2, 0xC4, 0xD5, 0xE6, 0, 0, 0, 0]

    small = from_dlpack(torch.zeros(3, dtype=torch.int8))
    for kind, message in ((cutlass.Float16, "has no room"), (cutlass.Int4, "cannot be packed")):
        with pytest.raises(ct.InvalidInputError, match=message):
            interop.convert_cute_tensor(torch.zeros(3), small, kind)
        assert small.element_type is cutlass.Int8
