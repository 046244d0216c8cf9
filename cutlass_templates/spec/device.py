"""What the search needs to know about a GPU, whether or not it is present."""

import re
from dataclasses import dataclass

from cutlass_templates.errors import InvalidInputError

MIB = 2**20
#: Those that there are kernels for.
CAPABILITIES = (80, 86, 89, 90, 100, 120)


@dataclass(frozen=True)
class Device:
    name: str
    #: Compute capability, as in 90 for 9.0.
    capability: int
    sm_count: int
    l2_bytes: int
    #: The most dynamic shared memory that one CTA may ask for.
    smem_bytes: int
    dram_gb_per_s: int

    @property
    def arch(self) -> str:
        """nvcc's name. From Hopper on, the matrix instructions need the `a` variant."""
        return f"sm_{self.capability}{'a' if self.capability >= 90 else ''}"


NAMED_DEVICES = {
    "a100": Device("NVIDIA A100-SXM4-80GB", 80, 108, 40 * MIB, 166_912, 2039),
    "l40s": Device("NVIDIA L40S", 89, 142, 96 * MIB, 101_376, 864),
    "h100": Device("NVIDIA H100 80GB HBM3", 90, 132, 50 * MIB, 232_448, 3352),
    "h200": Device("NVIDIA H200", 90, 132, 60 * MIB, 232_448, 4814),
    "b200": Device("NVIDIA B200", 100, 148, 126 * MIB, 232_448, 7672),
    "rtx5090": Device("NVIDIA GeForce RTX 5090", 120, 170, 96 * MIB, 101_376, 1792),
}


def is_model(device: Device, name: str | None) -> bool:
    """Whether it is the named GPU, in any of its forms. With no name, whether it has kernels."""
    if name is None:
        return device.capability in CAPABILITIES
    return name.strip().lower() in re.findall(r"\w+", device.name.lower().replace("rtx ", "rtx"))


def named_device(name: str) -> Device:
    if (device := NAMED_DEVICES.get(str(name).strip().lower())) is None:
        raise InvalidInputError(f"unknown GPU name {name!r}; use one of {', '.join(NAMED_DEVICES)}")
    return device
