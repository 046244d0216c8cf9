"""Copies another checkout of this package under a new name, so that one process can run both."""

import re
import shutil
from pathlib import Path

NAME = "cutlass_earlier"
#: The package and its operators, its settings, its cache, and the functions that Inductor calls.
_RENAMED = {
    "cutlass_templates": NAME,
    "CUTLASS_TEMPLATES_": f"{NAME.upper()}_",
    r'(?<=user_cache_path\(")cutlass-templates': NAME,
    r"\bcutlass_(?=(gemm|fused|fused_one|appending|accumulating)\b)": f"{NAME}_",
}


def install(checkout: Path, folder: Path) -> None:
    """Writes the package into `folder`."""
    package = shutil.copytree(checkout / "cutlass_templates", folder / NAME)
    shutil.copytree(checkout / "templates", package / "templates")
    for path in (*package.rglob("*.py"), *package.rglob("*.jinja")):
        text = path.read_text(encoding="utf-8")
        for old, new in _RENAMED.items():
            text = re.sub(old, new, text)
        path.write_text(text, encoding="utf-8")
