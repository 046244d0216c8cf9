"""Builds and timings on a Ray cluster, whose nodes share no file with this machine.

A run of nvcc is a task on any node that has our toolchain; other compilers run here. Each GPU has
one actor, which is sent a row's binaries in a bundle and sends its records back in another.
"""

import contextlib
import io
import logging
import queue
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray

from cutlass_templates import log, settings
from cutlass_templates.build import bundle, inventory, pool
from cutlass_templates.build.binaries import Binary, find_binary, get_binary
from cutlass_templates.build.nvcc import CompileJob, InterruptedBuildError
from cutlass_templates.build.toolchain import find_toolchain
from cutlass_templates.codegen.families import registered, registry
from cutlass_templates.errors import BuildError, CutlassTemplatesError, DeviceError
from cutlass_templates.spec.device import is_model, named_device
from cutlass_templates.tune import winners
from cutlass_templates.warm import plan, remote
from cutlass_templates.warm.workers import DEFAULT_GPU
from cutlass_templates.workload.row import Row

RETRIES = 3
#: How long a node may take to answer its first question, and how often a wait looks up.
START_TIMEOUT_S, POLL_S = 120, 2

Node = dict[str, Any]


def _on(*nodes: Node) -> dict[str, Any]:
    ids = ",".join(node["NodeID"] for node in nodes)
    return {"label_selector": {"ray.io/node-id": f"in({ids})"}}


def _refuse(node: Node, reason: str) -> None:
    name = f"{node['NodeName']} on {node['NodeManagerHostname']} ({node['NodeID'][:8]})"
    log.warn_once(f"the node {name} is refused: {reason}")


def _answers(asked: list[tuple[Node, Any]]) -> Iterator[tuple[int, Any]]:
    """The position and the answer of each that gives one."""
    if asked:
        ray.wait([ref for _, ref in asked], num_returns=len(asked), timeout=START_TIMEOUT_S)
    for position, (node, ref) in enumerate(asked):
        try:
            yield position, ray.get(ref, timeout=POLL_S)
        except ray.exceptions.GetTimeoutError:
            _refuse(node, f"it did not answer in {START_TIMEOUT_S} s")
        except ray.exceptions.RayError as error:
            _refuse(node, f"it cannot run cutlass-templates: {str(error).strip().splitlines()[-1]}")


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """Ray wraps an error in its whole traceback."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None  # type: ignore[misc]


def _is_for_nvcc(job: CompileJob) -> bool:
    return job.source_file == CompileJob.source_file


def _families() -> str:
    """This machine and the tuners must agree on them, whichever compilers each has."""
    every = registry.families().values()
    usable = (x.name for x in every if x.find_compiler is find_toolchain or x.fingerprint())
    return ",".join(settings.families() or usable)


class Cluster:
    def __init__(self, gpu: str | None, jobs: int | None) -> None:
        self.device, self.tuners = named_device(gpu or DEFAULT_GPU), 0
        self._builders: list[Node] = []
        usable = self._survey()
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._alive = set(self._start_tuners(usable, gpu))
        self.tuners = len(self._alive)
        for tuner in self._alive:
            self._idle.put(tuner)
        cores = sum(int(node["Resources"].get("CPU", 0)) for node in self._builders)
        self._threads = ThreadPoolExecutor(jobs or max(1, cores))
        self._build = ray.remote(remote.build).options(
            num_cpus=1, max_retries=RETRIES, retry_exceptions=[InterruptedBuildError],
            **_on(*self._builders),
        )  # fmt: skip

    def _survey(self) -> list[Node]:
        """The nodes that agree with this machine or, if it has no nvcc, with the first node."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        ask = ray.remote(remote.own_setup)
        asked = [(node, ask.options(num_cpus=0, **_on(node)).remote()) for node in nodes]
        own, usable = remote.own_setup(), []
        toolchain = own.toolchain
        for position, setup in _answers(asked):
            node = nodes[position]
            if setup.source_hash != own.source_hash:
                _refuse(node, "it has another version of cutlass-templates")
                continue
            theirs = setup.toolchain
            toolchain = toolchain or theirs
            if theirs and toolchain and theirs.fingerprint != toolchain.fingerprint:
                _refuse(node, f"its toolchain, {theirs}, is not {toolchain}")
                continue
            usable.append(node)
            if theirs and node["Resources"].get("CPU"):
                self._builders.append(node)
        if toolchain is None or not self._builders:
            wanted = toolchain or "nvcc"
            raise BuildError(f"no node of the cluster has a CPU, {wanted} and our version")
        self._toolchain = toolchain
        return usable

    def _start_tuners(self, nodes: list[Node], gpu: str | None) -> Iterator[Any]:
        """Those of one model: the named one, or else the first that is found."""
        places = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
        actor: Any = ray.remote(remote.RowTuner)
        tuners = [actor.options(num_cpus=0, num_gpus=1, **_on(node)).remote() for node in places]
        asked = [(node, tuner.gpu.remote()) for node, tuner in zip(places, tuners, strict=True)]
        model = None
        for position, device in _answers(asked):
            if device and is_model(device, gpu) and device.name == (model or device.name):
                self.device, model = device, device.name
                yield tuners[position]

    def _find(self, job: CompileJob) -> Binary | None:
        return find_binary(job, self._toolchain if _is_for_nvcc(job) else None)

    def build(self, job: CompileJob) -> Future[Binary]:
        if not _is_for_nvcc(job):
            return pool.submit(job)
        return self._threads.submit(get_binary, job, self._toolchain, self._compile)

    def _compile(self, job: CompileJob) -> tuple[bytes, str]:
        ref = self._build.remote(job)
        ids = {node["NodeID"] for node in self._builders}
        try:
            with _own_errors():
                while not ray.wait([ref], timeout=POLL_S)[0]:
                    if not any(node["Alive"] and node["NodeID"] in ids for node in ray.nodes()):
                        raise InterruptedBuildError("every node that could build has been lost")
                result: tuple[bytes, str] = ray.get(ref)
                return result
        except ray.exceptions.RayError as error:
            raise InterruptedBuildError(f"Ray could not build {job.name}: {error}") from error

    def _parcel(self, row: Row, top: int | None) -> bytes:
        entries: list[inventory.Entry] = []
        for each in plan.tunings(row, self.device, top):
            for root in settings.cache_dirs():
                entries.append(inventory.ProblemEntry(root, root / winners.folder(each.template)))
            for config in each.configs:
                if (
                    binary := self._find(each.template.generate(config).request._job)
                ) and binary.path:
                    entries.append(
                        inventory.BinaryEntry(binary.path.parents[3], binary.path.parent)
                    )
        parcel = io.BytesIO()
        bundle.pack(entries, parcel)
        return parcel.getvalue()

    def tune(self, row: Row, top: int | None) -> int:
        parcel = self._parcel(row, top)
        chosen = {"EFFORT": settings.effort(), "FAMILY": _families()}
        paths, hashes = registered.import_paths(), registered.fingerprints()
        users = {paths[name]: hashes[name] for name in chosen["FAMILY"].split(",") if name in paths}
        for _ in range(1 + RETRIES):
            if (tuner := self._idle.get()) is None:
                self._idle.put(None)
                break
            try:
                with _own_errors():
                    count, records = ray.get(tuner.tune.remote(row, top, chosen, parcel, users))
                bundle.unpack(io.BytesIO(records))
                return int(count)
            except ray.exceptions.RayActorError:
                self._alive.discard(tuner)
            finally:
                if tuner in self._alive or not self._alive:
                    self._idle.put(tuner if self._alive else None)
        raise DeviceError("each GPU that it was given to has been lost")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def connected(address: str, gpu: str | None, jobs: int | None) -> Iterator[Cluster]:
    if address == "local":
        raise CutlassTemplatesError("--ray takes the address of a cluster that is running")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise CutlassTemplatesError(f"cannot reach a Ray cluster at {address}: {error}") from error
    try:
        with (
            settings.overridden(FAMILY=_families()),
            contextlib.closing(Cluster(gpu, jobs)) as cluster,
        ):
            yield cluster
    finally:
        ray.shutdown()
