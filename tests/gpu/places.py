"""Runs Python in new processes, as if on several machines."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = ["-m", "cutlass_templates.cli.main"]
FROZEN = {"FROZEN": 1, "NVCC": "/no/such/nvcc"}


class Places:
    """Runs the release at `source` in `folder`, where each place has caches of its own."""

    def __init__(self, folder, source=ROOT, **settings):
        self._folder, self._source, self._settings = folder, source, settings

    def __call__(self, place, *arguments, **settings):
        """Gives the last line that it prints."""
        settings = self._settings | settings | {"CACHE_DIR": self._folder / place}
        env = {k: v for k, v in os.environ.items() if not k.startswith("CUTLASS_TEMPLATES_")}
        env |= {f"CUTLASS_TEMPLATES_{name}": str(value) for name, value in settings.items()}
        env["TORCHINDUCTOR_CACHE_DIR"] = str(self._folder / f"inductor-{place}")
        env["PYTHONPATH"] = f"{self._source}{os.pathsep}{env.get('PYTHONPATH', '')}"
        output = subprocess.check_output([sys.executable, *arguments], env=env, cwd=self._folder)
        return output.strip().rpartition(b"\n")[2]

    def script(self, place, text, **settings):
        return json.loads(self(place, "-c", text, **settings))
