"""The copy that benchmarks/regression.py times must share nothing with the package."""

import subprocess
import sys

from benchmarks import earlier

BOTH = """
import importlib, sys
from torch._inductor.select_algorithm import extern_kernels

sys.path.append(sys.argv[1])
packages, functions = [], []
for name in ("cutlass_templates", "cutlass_earlier"):
    package = importlib.import_module(name)
    package.inductor_options()
    packages.append(package)
    functions.append({k: v for k, v in vars(extern_kernels).items() if k.startswith("cutlass_")})
ours, both = functions
assert ours and ours.items() <= both.items() and len(both) == 2 * len(ours), both
assert len({each.settings.cache_dir() for each in packages}) == 2
"""


def test_a_copy_has_its_own_functions_and_its_own_cache(request, tmp_path, monkeypatch):
    monkeypatch.delenv("CUTLASS_TEMPLATES_CACHE_DIR")
    earlier.install(request.config.rootpath, tmp_path)
    subprocess.run([sys.executable, "-c", BOTH, tmp_path], check=True)
