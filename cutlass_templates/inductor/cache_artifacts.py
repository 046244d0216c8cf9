"""Our winners and binaries among `torch.compiler.save_cache_artifacts`.

They travel as torch's own `autotune` artifacts, which it unpacks into Inductor's cache. With a type
of our own, a process that had not imported us yet would drop all the artifacts.
"""

import base64
import io
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from cutlass_templates import compat, log, settings
from cutlass_templates.build import bundle, files
from cutlass_templates.build.inventory import BinaryEntry, Entry, ProblemEntry
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.errors import CutlassTemplatesError

_FOLDER = "cutlass_templates_artifacts"
_KEY_FILE = "key.json"
#: Each loaded bundle, with the cache that it has been merged into.
_merged: set[tuple[Path, Path]] = set()


def _record(name: str, text: str) -> None:
    compat.CacheArtifactManager.record_artifact("autotune", f"{_FOLDER}/{name}", text)


def _loaded(name: str) -> Path:
    return Path(compat.inductor_cache_dir(), _FOLDER, name)


@lru_cache(maxsize=1024)
def _packed(entry: Entry, _paths: tuple[str, ...]) -> str:
    """A zip holds the time, and torch drops only an artifact that it has seen byte for byte."""
    bundle.pack([entry], packed := io.BytesIO())
    return base64.b64encode(packed.getvalue()).decode()


def _entries(kernel: CUTLASSTemplateCaller, records: Path | None) -> Iterator[Entry]:
    for root in settings.cache_dirs():
        home = root / "binaries" / kernel.request._job.key
        yield from (BinaryEntry(root, folder) for folder in home.glob("[0-9a-f]*"))
        if records:
            yield ProblemEntry(root, root / records)


def record(kernel: CUTLASSTemplateCaller, records: Path | None = None) -> None:
    """Adds its binary, and a problem's folder of records, to what torch would save."""
    for entry in _entries(kernel, records):
        if paths := tuple(entry.paths):
            _record(f"{files.digest(paths)}.bundle", _packed(entry, paths))


def merge_loaded() -> None:
    """Imports the bundles that `load_cache_artifacts` has left in Inductor's cache."""
    for path in sorted(_loaded("").glob("*.bundle")):
        if (path, settings.cache_dir()) not in _merged:
            _merged.add((path, settings.cache_dir()))
            try:
                bundle.unpack(io.BytesIO(base64.b64decode(json.loads(path.read_bytes()))))
            except (CutlassTemplatesError, OSError, ValueError) as error:
                log.warn_once(f"kernels from load_cache_artifacts are not used: {error}", _FOLDER)


def graph_key(own: str, retry_token: str) -> str:
    """The part of a graph's key that differs between machines. Loaded artifacts bring theirs."""
    path = _loaded(_KEY_FILE)
    key = (str(json.loads(path.read_bytes())) if path.exists() else own) + retry_token
    _record(_KEY_FILE, key)
    return key
