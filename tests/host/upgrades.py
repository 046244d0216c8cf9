"""What tests of upgrades share: a later release's templates, a new process, and a wrong kernel."""

import shutil

import torch

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.build import package
from cutlass_templates.codegen import sources, template
from cutlass_templates.codegen.families import dsl
from cutlass_templates.codegen.families.gemv import GemvTemplate
from cutlass_templates.codegen.families.quantized import QuantizedTemplate
from cutlass_templates.direct import plans
from cutlass_templates.inductor import cache_artifacts
from cutlass_templates.inductor.lowering import dispatch
from tests.host.helpers import command
from tests.host.stand_in import Benchmarker, StandIn

CLASSES = (ct.CuteGemmTemplate, ct.CollectiveGemmTemplate, ct.CuteDSLGemmTemplate)
CLASSES += (GemvTemplate, QuantizedTemplate)


def forget():
    """Leaves this process with no more than a new one would have."""
    torch.compiler.reset()
    for table in (plans._plans, plans._programs, dispatch._abandoned, log.counters, log._warned):
        table.clear()
    cache_artifacts._merged.clear()
    dispatch.programs_of.cache_clear()
    dispatch._runners.cache_clear()


class Machine(StandIn):
    """A stand-in GPU with the real stores, and a copy of the templates that a test may edit."""

    def __init__(self, monkeypatch, folder, setting, capsys):
        super().__init__(monkeypatch, real_stores=True)
        self._folder, self._setting, self._capsys = folder, setting, capsys
        self.templates = shutil.copytree(package.TEMPLATES, folder / "templates")
        #: The name of each kernel that was checked, and those that fail their check.
        self.checked, self.wrong = [], set()

        def moved(path):
            return self.templates / path.relative_to(package.TEMPLATES)

        def check(_, caller):
            self.checked.append(caller.name)
            return "wrong result" if caller.name in self.wrong else None

        for module in (sources, template):
            monkeypatch.setattr(module, "TEMPLATES", self.templates)
        monkeypatch.setattr(dsl, "_FOLDER", moved(dsl._FOLDER))
        for kind in CLASSES:
            monkeypatch.setattr(kind, "template_file", moved(kind.template_file))
            monkeypatch.setattr(kind, "include_dirs", [*map(moved, kind.include_dirs)])
        monkeypatch.setattr(Benchmarker, "check", check)
        setting("EFFORT", "fast")
        self.restart()

    def restart(self):
        forget()
        self.checked.clear()
        self.launches.clear()

    def edit(self, name, old, new):
        text = (self.templates / name).read_text()
        assert old in text
        (self.templates / name).write_text(text.replace(old, new, 1))

    def upgrade(self):
        """Changes the source of every kernel."""
        self.edit("include/ct/math.cuh", "\n", "\n// a later release\n")
        self.edit("dsl/ct_dsl/ptx.py", "\n", "\n# a later release\n")
        self.restart()

    def ship(self, bundle=None):
        """Moves to a frozen server with no compiler, which has only a bundle."""
        if bundle is None:
            bundle = self._folder / "bundle.zip"
            assert command(self._capsys, "cache", "export", bundle).status == 0
        shutil.rmtree(server := self._folder / "server", ignore_errors=True)
        for name, value in {"CACHE_DIR": server, "NVCC": "/no/such/nvcc", "FROZEN": 1}.items():
            self._setting(name, value)
        assert command(self._capsys, "cache", "import", bundle).status == 0
        assert command(self._capsys, "cache", "verify").status == 0
        self.restart()

    @property
    def ran(self):
        return [each.job.name for each in self.launches]
