"""Where a warm-up's builds and timings run."""

from concurrent.futures import Future
from typing import Protocol

from cutlass_templates import log
from cutlass_templates.build import pool
from cutlass_templates.build.binaries import Binary
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import Device, is_model, named_device
from cutlass_templates.warm import plan
from cutlass_templates.workload.row import Row

DEFAULT_GPU = "h100"


class Workers(Protocol):
    #: The GPU to build for.
    device: Device
    #: How many rows can be tuned at once: 0 when that GPU is not at hand.
    tuners: int

    def build(self, job: CompileJob) -> Future[Binary]: ...

    def tune(self, row: Row, top: int | None) -> int:
        """Returns how many problems had to be tuned."""


class ThisMachine:
    def __init__(self, gpu: str | None) -> None:
        self.device, self.tuners = named_device(gpu or DEFAULT_GPU), 0
        if driver.has_gpu():
            self._index = driver.current_index()
            if is_model(present := driver.describe(self._index), gpu):
                self.device, self.tuners = present, 1

    def build(self, job: CompileJob) -> Future[Binary]:
        return pool.submit(job)

    def tune(self, row: Row, top: int | None) -> int:
        before = log.counters["tuned"]
        plan.tune(row, self._index, top)
        return log.counters["tuned"] - before
