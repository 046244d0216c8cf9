"""`CUTLASSTemplate`: the base of every kernel family, ours and the user's."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import jinja2
import sympy

from cutlass_templates import settings
from cutlass_templates.bench.request import CUTLASSBenchmarkRequest
from cutlass_templates.build.files import digest
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen import sources
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.canonical import canonical, launch_key
from cutlass_templates.codegen.printers.cpp import print_epilogue
from cutlass_templates.codegen.printers.params import print_params
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.spec import launch as spec
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.dtypes import to_dtype
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.launch import AppendArg, ArgInfo, KernelArg, Launch
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings

#: The kernel's name is a hash of its source, so this stands in for it until the source is known.
_NAME_PLACEHOLDER = "CUTLASS_KERNEL_NAME"


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == __name__.partition(".")[0]


class CUTLASSTemplate(ABC):
    """Renders the kernels of one problem from a Jinja file.

    A subclass names its `template_file`, and defines `configs` and `launch`. The file sees
    `config`, `kernel_name`, `header`, `globals`, `params` (the `Params` struct that the kernel
    takes), `epilogue_function`, and whatever `context` adds.

    Args:
        problem: What to compute.
        gpu: A name such as "h100", or None for the current device.
        input_reorder: For each positional argument of the caller, its place among the problem's
            inputs (a, b, then the epilogue's). (2, 0, 1) gives addmm's (bias, a, b).
    """

    #: An absolute path, or one relative to the module that sets it.
    template_file: ClassVar[str | Path]
    #: Folders of the subclass's own headers, found in the same way.
    include_dirs: ClassVar[Sequence[str | Path]] = ()
    #: Rendered source by `make_key`, shared by all subclasses.
    code_cache: ClassVar[dict[str, str]] = {}

    _siblings: Siblings = ALONE
    #: How a family's source is built, and how its binary is called.
    _job_type: ClassVar[type[CompileJob]] = CompileJob
    #: Whether nvcc gives the family's kernels the same code in a batch as alone.
    _is_batchable: ClassVar[bool] = False
    _features: ClassVar[frozenset[Feature]] = frozenset()

    def __init__(
        self,
        problem: GemmProblem,
        gpu: str | Device | None = None,
        *,
        input_reorder: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(problem, GemmProblem):
            raise InvalidInputError(f"the problem must be a GemmProblem, not {problem!r}")
        self.problem = problem
        self.device = driver.resolve(gpu)
        self.input_reorder = None if input_reorder is None else tuple(input_reorder)
        places = list(range(len(problem.inputs)))
        if self.input_reorder is not None and sorted(self.input_reorder) != places:
            raise InvalidInputError(f"input_reorder must be an ordering of {places}")
        if not problem.graph.is_identity and not self.supports_epilogue_fusion():
            raise CantImplementError(f"{type(self).__name__} cannot fuse an epilogue")
        if lacking := [each for each in problem.features if each not in self._features]:
            raise CantImplementError(f"{type(self).__name__} cannot {lacking[0].value}")

    @abstractmethod
    def configs(self) -> Sequence[Any]:
        """The legal configs, the most promising first. Each is a frozen dataclass or plain data."""

    @abstractmethod
    def launch(self, config: Any) -> Launch:
        """The kernel's arguments and geometry. May raise CantImplementError."""

    def context(self, config: Any) -> Mapping[str, Any]:
        """More variables for the Jinja file. They are hashed, so they must be plain data."""
        return {}

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        """Whether the Jinja file calls the printed `epilogue` function."""
        return False

    def get_runtime_arg_info(self) -> list[ArgInfo]:
        """The knobs that are passed at launch, and so need no new binary."""
        return []

    def get_runtime_arg_values(self, **given: Any) -> list[Any]:
        """One value for each of `get_runtime_arg_info`. Override it to supply defaults."""
        names = [each.name for each in self.get_runtime_arg_info()]
        if missing := [name for name in names if name not in given]:
            raise InvalidInputError(f"the run-time argument `{missing[0]}` has no value")
        return [given[name] for name in names]

    def runtime_variants(self, config: Any) -> list[dict[str, Any]]:
        """Run-time knobs for the tuner to try on a finalist, beside the defaults."""
        return []

    def header(self) -> str:
        """The includes at the top of the source."""
        return "\n".join(
            [
                "#include <cuda.h>",
                "#include <cutlass/numeric_types.h>",
                "",
                '#include "ct/math.cuh"',
                '#include "ct/tensor.cuh"',
            ]
        )

    def globals(self) -> str:
        """Declarations for the whole source: `Element`, the type of A."""
        return f"using Element = {to_dtype(self.problem.dtype).cutlass_type};"

    @staticmethod
    def cute_int(value: Any) -> str:
        """C++ for a size: a static `cute::Int` if it is a number, or else its expression."""
        if isinstance(value, int | sympy.Integer):
            return f"cute::Int<{int(value)}>{{}}"
        return value if isinstance(value, str) else str(sympy.cxxcode(value))

    @staticmethod
    def cutlass_type_cast(dtype: Any, pointer: str) -> str:
        """C++ that casts a pointer to the CUTLASS type of a torch dtype, or of a tensor's."""
        return f"({to_dtype(getattr(dtype, 'dtype', dtype)).cutlass_type}*)({pointer})"

    def render(self, config: Any) -> str:
        """The source of one config, rendered afresh, with a placeholder for `kernel_name`."""
        template = sources.compile_template(self._files)
        try:
            return template.render(self._variables(config))
        except jinja2.TemplateError as error:
            raise InvalidInputError(f"cannot render {self.template_file}: {error}") from error

    def make_key(self, config: Any) -> str:
        """The sha256 of all that Jinja and nvcc see, which leaves out every run-time value."""
        # Nothing says what an overriding `render` reads, so its result is the only safe key.
        custom = self.render(config) if self._has_own_render() else None
        return digest(self._fingerprint, canonical(self._variables(config)), custom)

    def generate_code_and_args(self, config: Any) -> tuple[str, tuple[KernelArg, ...]]:
        """The source, through `code_cache`, and the fields of the kernel's `Params`."""
        return self._job(config).source, self._full_launch(config).args

    def generate(self, config: Any = None, **runtime_args: Any) -> CUTLASSTemplateCaller:
        """A caller for this config, by default the first. Needs no GPU and no compiler."""
        config = self.configs()[0] if config is None else config
        names = [each.name for each in self.get_runtime_arg_info()]
        if unknown := [name for name in runtime_args if name not in names]:
            raise InvalidInputError(
                f"`{unknown[0]}` is no run-time argument; there are: {', '.join(names) or 'none'}"
            )
        values = dict(zip(names, self.get_runtime_arg_values(**runtime_args), strict=True))
        request = CUTLASSBenchmarkRequest(
            self.problem,
            self._job(config),
            self._full_launch(config),
            tuple(values.items()),
            self._siblings,
        )
        return CUTLASSTemplateCaller(request, config, values, self.input_reorder)

    @classmethod
    def cache_clear(cls) -> None:
        """Empties `code_cache`."""
        cls.code_cache.clear()

    def _on(self, device: Device) -> "CUTLASSTemplate":
        """This template for another GPU of its architecture."""
        other = copy.copy(self)
        other.device = device
        return other

    @property
    def _number_type(self) -> str:
        """The C++ type in which a Python number reaches the epilogue."""
        return "float"

    def _sum_order(self, config: Any) -> object:
        """Configs with equal values give equal bits. 1 is a single pass along K."""
        return config

    def _seldom_beats(self, config: Any, others: Sequence[Any]) -> bool:
        """Whether a search that has `others` loses little without this config."""
        return False

    @property
    def _stored_name(self) -> str:
        return type(self).__qualname__

    def _shares_kernels_at(self, sizes: Mapping[str, int]) -> bool:
        """Whether a winner that was tuned at these sizes could serve this problem."""
        return True

    def _signature(self, config: Any) -> str:
        """A hash of what the subclass adds to this kernel, without our headers and printers."""
        launch = launch_key(self._full_launch(config))
        files = [self.render(config)] if self._has_own_render() else self._files
        variables = canonical([self.header(), self.globals(), self.context(config)])
        return digest(files, self._own_headers, variables, launch)

    @classmethod
    def _has_own_render(cls) -> bool:
        return cls.render is not CUTLASSTemplate.render

    @classmethod
    def _resolve(cls, attribute: str, path: str | Path) -> Path:
        if Path(path).is_absolute():
            return Path(path)
        owner = next(base for base in cls.__mro__ if attribute in vars(base))
        try:
            return Path(inspect.getfile(owner)).resolve().parent / path
        except (TypeError, OSError):  # defined in a notebook or at the prompt
            return Path(path).resolve()

    @classmethod
    def _source_files(cls) -> sources.Files:
        """The Jinja files and the headers that the class names, as they are now."""
        headers = sources.read_headers([cls._resolve("include_dirs", x) for x in cls.include_dirs])
        return headers if cls._has_own_render() else (*cls._read_template(cls), *headers)

    @classmethod
    def _read_template(cls, holder: Any) -> sources.Files:
        if not hasattr(holder, "template_file"):
            raise InvalidInputError(f"{cls.__name__} must set `template_file`")
        return sources.read_template(cls._resolve("template_file", holder.template_file))

    @cached_property
    def _files(self) -> sources.Files:
        return self._read_template(self)

    @cached_property
    def _own_headers(self) -> sources.Files:
        return sources.read_headers([self._resolve("include_dirs", x) for x in self.include_dirs])

    @cached_property
    def _headers(self) -> sources.Files:
        """All that a source could include. A kernel's job holds only those that it does."""
        ours = sources.read_headers([TEMPLATES / "include"])
        return tuple(dict((*ours, *self._own_headers)).items())

    @cached_property
    def _fingerprint(self) -> str:
        if self._has_own_render():
            return digest(self._headers, self.device.arch)
        texts = "\n".join([*(text for _, text in self._files), self.header()])
        return digest(self._files, self._included(texts), self.device.arch)

    def _included(self, source: str) -> sources.Files:
        return sources.included(source, self._headers)

    def _job(self, config: Any) -> CompileJob:
        if not settings.code_cache():
            source = self.render(config)
        elif (key := self.make_key(config)) in self.code_cache:
            source = self.code_cache[key]
        else:
            source = self.code_cache[key] = self.render(config)
        if _NAME_PLACEHOLDER not in source:
            raise InvalidInputError(
                f"{type(self).__name__} must name its kernel {{{{ kernel_name }}}}"
            )
        headers, arch = self._included(source), self.device.arch
        name = f"cutlass_{digest(source, headers, arch, self._job_type.flags)[:8]}"
        source = source.replace(_NAME_PLACEHOLDER, name)
        is_batchable = self._is_batchable and is_ours(type(self))
        return self._job_type(name, source, headers, arch, is_batchable=is_batchable)

    def _full_launch(self, config: Any) -> Launch:
        launch = self.launch(config)
        knobs = self.get_runtime_arg_info()
        arguments = (*self.problem.inputs, *self.problem.outputs)
        for arg in launch.args:
            if isinstance(arg, spec.SizeArg | AppendArg):
                continue
            is_number = isinstance(arg, ArgInfo)
            wanted = arg.name if isinstance(arg, ArgInfo) else arg.source
            fields = [x.field for x in arguments if (x.dtype is None) == is_number]
            if wanted not in fields or (isinstance(arg, ArgInfo) and arg.ty != self._number_type):
                raise InvalidInputError(
                    f"{arg} is none of the problem's {'float numbers' if is_number else 'tensors'}"
                    f": {', '.join(fields) or 'it has none'}"
                )
        return replace(launch, args=(*launch.args, *knobs))

    def _variables(self, config: Any) -> dict[str, Any]:
        problem = self.problem
        narrow = replace(problem, dtype="fp32") if problem.graph.is_wide else problem
        return {
            "config": config,
            "kernel_name": _NAME_PLACEHOLDER,
            "header": self.header(),
            "globals": self.globals(),
            "params": print_params(self.problem, self._full_launch(config).args),
            "epilogue_function": print_epilogue(narrow),
            **self.context(config),
        }
