"""The one table of number formats: our names, torch's and CUTLASS's."""

from dataclasses import dataclass

from cutlass_templates.errors import InvalidInputError


@dataclass(frozen=True)
class DType:
    name: str
    torch_name: str
    cutlass_type: str
    size_bytes: int
    #: The gap between 1 and the next value; 0 for a type that is not floating point.
    epsilon: float = 0.0


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp64", "float64", "double", 8, 2**-52),
        DType("fp32", "float32", "float", 4, 2**-23),
        DType("tf32", "float32", "float", 4, 2**-10),
        DType("fp16", "float16", "cutlass::half_t", 2, 2**-10),
        DType("bf16", "bfloat16", "cutlass::bfloat16_t", 2, 2**-7),
        DType("e4m3", "float8_e4m3fn", "cutlass::float_e4m3_t", 1, 2**-3),
        DType("e5m2", "float8_e5m2", "cutlass::float_e5m2_t", 1, 2**-2),
        DType("int32", "int32", "int32_t", 4),
        DType("int16", "int16", "int16_t", 2),
        DType("int8", "int8", "int8_t", 1),
        DType("uint8", "uint8", "uint8_t", 1),
        DType("bool", "bool", "bool", 1),
    )
}
FP8 = ("e4m3", "e5m2")

_BY_ANY_NAME = {
    **DTYPES,
    **{dtype.torch_name: dtype for dtype in DTYPES.values() if dtype.name != "tf32"},
    "half": DTYPES["fp16"],
    "float": DTYPES["fp32"],
    "double": DTYPES["fp64"],
}


def find_dtype(value: object) -> DType | None:
    """Looks up one of our names, a torch dtype, or the name of one."""
    return _BY_ANY_NAME.get(str(value).strip().lower().removeprefix("torch."))


def stored_dtype(value: object) -> DType:
    """TF32 is a way to multiply fp32 tensors, so only an operand can be of that type."""
    dtype = to_dtype(value)
    return DTYPES["fp32"] if dtype.name == "tf32" else dtype


def to_dtype(value: object) -> DType:
    if (dtype := find_dtype(value)) is None:
        raise InvalidInputError(f"unknown dtype {value!r}; use one of {', '.join(DTYPES)}")
    return dtype
