"""What runs on the nodes of a cluster. A node that only builds never imports torch."""

import io
import pkgutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cutlass_templates import settings
from cutlass_templates.build import bundle, inventory
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.build.package import source_hash
from cutlass_templates.build.toolchain import Toolchain, find_toolchain
from cutlass_templates.errors import BuildError, CutlassTemplatesError
from cutlass_templates.spec.device import Device
from cutlass_templates.workload.row import Row


@dataclass(frozen=True)
class Setup:
    #: Of this package.
    source_hash: str
    toolchain: Toolchain | None


def own_setup() -> Setup:
    try:
        return Setup(source_hash(), find_toolchain())
    except BuildError:
        return Setup(source_hash(), None)


def build(job: CompileJob) -> tuple[bytes, str]:
    return job.build(job.find_compiler())


def _register(path: str, fingerprint: str) -> None:
    from cutlass_templates.codegen.families import registered

    try:
        kind = registered.register_template(pkgutil.resolve_name(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise CutlassTemplatesError(
            f"a GPU node cannot import the template {path} ({error}); install it on each node"
        ) from error
    if registered.fingerprints()[kind.__name__.lower()] != fingerprint:
        raise CutlassTemplatesError(f"a GPU node has another version of the template {path}")


class RowTuner:
    """Owns one GPU. It keeps nothing between rows, so any tuner can take over from a lost one."""

    def __init__(self) -> None:
        from cutlass_templates.warm.workers import ThisMachine

        self._machine = ThisMachine(None)

    def gpu(self) -> Device | None:
        return self._machine.device if self._machine.tuners else None

    def tune(
        self, row: Row, top: int | None, chosen: dict[str, str], given: bytes, users: dict[str, str]
    ) -> tuple[int, bytes]:
        """Returns how many problems had to be tuned, and a bundle of their records.

        Args:
            chosen: Settings.
            given: A bundle of binaries and records.
            users: The fingerprint of each registered template, by its import path.
        """
        for path, fingerprint in users.items():
            _register(path, fingerprint)
        with (
            tempfile.TemporaryDirectory(prefix="cutlass-templates-") as root,
            settings.overridden(CACHE_DIR=root, BASE_CACHE_DIRS="", **chosen),
        ):
            bundle.unpack(io.BytesIO(given))
            count = self._machine.tune(row, top)
            result = io.BytesIO()
            bundle.pack([*inventory.problems(Path(root)), inventory.buckets(Path(root))], result)
        return count, result.getvalue()
