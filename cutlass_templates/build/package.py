"""Where this package's own files are, and the hash of them all."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
#: A wheel holds the folder inside the package, and a checkout beside it.
TEMPLATES = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"


@cache
def source_hash() -> str:
    code = [path for path in sorted(_PACKAGE.rglob("*.py")) if TEMPLATES not in path.parents]
    # An install compiles the DSL's files, and the result holds the time at which it did.
    templates = [x for x in sorted(TEMPLATES.rglob("*")) if x.is_file() and x.suffix != ".pyc"]
    paths = [*code, *templates]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
