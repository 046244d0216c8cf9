"""Each family's keys. As a script, it prints them before and after it edits its own headers."""

import json
import os
from pathlib import Path

import cutlass_templates as ct
from cutlass_templates.build import package
from cutlass_templates.codegen.families.registry import FAMILIES
from cutlass_templates.spec.device import named_device
from cutlass_templates.spec.siblings import ALONE


def edit_keeping_the_time(path):
    times = path.stat()
    path.write_text(path.read_text() + "\n")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def keys():
    """Those of a kernel and of its binary, then what Inductor's cache of our decisions goes by."""
    result = []
    for name, family in FAMILIES.items():
        form = "int8" if name == "quantized" else None
        problem = ct.GemmProblem(500, 512, 512, epilogue="acc * s[m] + bias[n]", _quantized=form)
        template = family.template(problem, named_device("h100"), ALONE)
        job = template.generate().request._job
        result += [template.make_key(template.configs()[0]), job.name, job.key]
    return [*result, package.source_hash.__wrapped__()]


if __name__ == "__main__":
    assert package.TEMPLATES.parent == Path.cwd() != Path(__file__).parents[2], "edit only a copy"
    before = keys()
    for header in ("include/ct/math.cuh", "dsl/ct_dsl/ptx.py"):
        edit_keeping_the_time(package.TEMPLATES / header)
    print(json.dumps([before, keys()]))
