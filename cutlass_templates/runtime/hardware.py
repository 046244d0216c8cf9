"""`HardwareInfo`: the facts that size a persistent kernel's grid."""

from typing import Any

from cuda.bindings import driver as cu

from cutlass_templates.errors import DeviceError, InvalidInputError
from cutlass_templates.runtime import calls, driver
from cutlass_templates.runtime.calls import check

MAX_CLUSTER_SIZE = 32
#: The first release with clusters in its occupancy API.
MIN_DRIVER = (11, 8)

_PROBE_THREADS = 128
_PROBE = """
.version 7.0
.target sm_75
.address_size 64
.visible .entry cutlass_templates_probe() { ret; }
"""


def _is_within(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high


class HardwareInfo:
    """Describes one GPU, numbered as in torch. No method changes the current CUDA context."""

    def __init__(self, device_id: int = 0) -> None:
        if not _is_within(device_id, 0, 2**31):
            raise InvalidInputError(f"device_id must be a whole number from 0, not {device_id!r}")
        driver.initialise()
        if (found := driver.version()) < MIN_DRIVER:
            raise DeviceError(
                "the driver supports CUDA {}.{}, and {}.{} is needed".format(*found, *MIN_DRIVER)
            )
        if device_id >= (count := check(cu.cuDeviceGetCount(), "count the GPUs")):
            raise InvalidInputError(f"there is no GPU {device_id}: CUDA sees {count}")
        self.device_id = device_id
        self._device = driver.describe(device_id)

    def get_l2_cache_size_in_bytes(self) -> int:
        """The size of the L2 cache."""
        return self._device.l2_bytes

    def get_device_multiprocessor_count(self) -> int:
        """The number of SMs."""
        return self._device.sm_count

    def get_max_active_clusters(self, cluster_size: int) -> int:
        """How many clusters the GPU holds at once, of a kernel that takes a whole SM for each CTA.

        It is 0 for a size that this GPU cannot launch.
        """
        if not _is_within(cluster_size, 1, MAX_CLUSTER_SIZE):
            raise InvalidInputError(
                f"cluster_size must be from 1 to {MAX_CLUSTER_SIZE}, not {cluster_size!r}"
            )
        if cluster_size > 1 and self._device.capability < 90:
            return 0
        probe = driver.ptx_function(_PROBE, "cutlass_templates_probe", self.device_id)
        with driver.pushed_context(self.device_id):
            calls.allow(probe, self._device.smem_bytes, cluster_size)
        return self._resident_clusters(probe, _PROBE_THREADS, self._device.smem_bytes, cluster_size)

    def _resident_clusters(self, function: Any, threads: int, smem_bytes: int, cluster: int) -> int:
        """The same for a kernel of our own, with its real registers and shared memory."""
        with driver.pushed_context(self.device_id):
            if cluster == 1:
                ctas = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, smem_bytes)
                return self._device.sm_count * int(check(ctas, "fit CTAs"))
            config = calls.launch_config(calls.Geometry((cluster,), threads, smem_bytes, cluster))
            result = cu.cuOccupancyMaxActiveClusters(function, config)
        if result[0] == cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            return 0
        return int(check(result, "fit clusters"))
