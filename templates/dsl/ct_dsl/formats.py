"""Number formats in memory. A stored value travels in the low bits of a 32-bit register."""

from cutlass import Float32, Int64, Uint32

from .barrier import choose
from .ptx import asm, pure

_THROUGH_HALF = "{{ .reg .b16 low, high; .reg .b32 pair; mov.b32 {{low, high}}, $1; {} }}"
_FP8 = "cvt.rn.f16x2.{}x2 pair, low; mov.b32 {{low, high}}, pair; cvt.f32.f16 $0, low;"

#: For each type: its bytes, and the PTX that makes a float of it.
_FORMATS = {
    "fp32": (4, "mov.b32 $0, $1;"),
    "bf16": (2, "{ .reg .b32 bits; shl.b32 bits, $1, 16; mov.b32 $0, bits; }"),
    "fp16": (2, _THROUGH_HALF.format("cvt.f32.f16 $0, low;")),
    "e4m3": (1, _THROUGH_HALF.format(_FP8.format("e4m3"))),
    "e5m2": (1, _THROUGH_HALF.format(_FP8.format("e5m2"))),
    "int32": (4, "cvt.rn.f32.s32 $0, $1;"),
    "int16": (2, "cvt.rn.f32.s16 $0, $1;"),
    "int8": (1, "cvt.rn.f32.s8 $0, $1;"),
    "uint8": (1, "cvt.rn.f32.u8 $0, $1;"),
    "bool": (1, "cvt.rn.f32.u8 $0, $1;"),
}
#: The types that go two to a register, with their names in PTX.
PAIRED = {"bf16": "bf16", "fp16": "f16"}


def size_bytes(dtype: str) -> int:
    return _FORMATS[dtype][0]


def bits(dtype: str) -> str:
    """The PTX type that loads or stores one value."""
    return f"u{8 * size_bytes(dtype)}"


def load(dtype: str, address: Int64) -> Uint32:
    return asm(f"ld.global.{bits(dtype)} $0, [$1];", address, results=[Uint32])[0]


def decode(dtype: str, stored: Uint32) -> Float32:
    return pure(Float32, _FORMATS[dtype][1], stored)


def encode(dtype: str, value: Float32) -> Uint32:
    if dtype == "fp16":
        # Adding -0 changes no bit. Without it, ptxas up to 13.3 serialises the WGMMAs whose sums
        # are rounded to fp16 one at a time.
        value = pure(Float32, "add.rn.f32 $0, $1, 0f80000000;", value)
    if dtype in PAIRED:
        return pack(dtype, value, Float32(0))
    return choose(value == 0, 0, 1) if dtype == "bool" else pure(Uint32, "mov.b32 $0, $1;", value)


def pack(dtype: str, low: Float32, high: Float32) -> Uint32:
    return pure(Uint32, f"cvt.rn.{PAIRED[dtype]}x2.f32 $0, $1, $2;", high, low)


def unpack(dtype: str, pair: Uint32) -> tuple[Float32, Float32]:
    high = decode("fp32", pair >> 16 << 16) if dtype == "bf16" else decode(dtype, pair >> 16)
    return decode(dtype, pair), high
