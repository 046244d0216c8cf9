"""Arrays and streams of other libraries. They cross by DLPack, with no copy."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import driver

_DLPACK_CUDA_DEVICES = (2, 13)  # device memory, and managed memory
_LEGACY_STREAM = 1  # the array interfaces' name for the default stream


def _is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, torch.Tensor)


def stream_handle(stream: Any) -> Any:
    """The raw handle of another library's stream. Anything else is left as it is."""
    if isinstance(stream, torch.cuda.Stream):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    return getattr(stream, "ptr", stream)


def _device_of(name: str, array: Any) -> torch.device:
    kind, index = array.__dlpack_device__()
    if kind not in _DLPACK_CUDA_DEVICES:
        raise InvalidInputError(f"{name} is a {type(array).__name__} that is not on a CUDA GPU")
    return torch.device("cuda", index)


def _imported(name: str, value: Any) -> Any:
    """DLPack makes the current stream wait for the work that its library has queued."""
    if isinstance(value, list | tuple):
        return [_imported(name, each) for each in value]
    if isinstance(value, Mapping):
        return {key: _imported(key, each) for key, each in value.items()}
    if not _is_array(value):
        return value
    _device_of(name, value)
    if any(stride < 0 for stride in getattr(value, "strides", None) or ()):
        raise InvalidInputError(f"{name} has a negative stride; pass a copy")
    try:
        return torch.utils.dlpack.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidInputError(f"{name} cannot be shared through DLPack: {error}") from error


def _exporter(array: Any) -> Callable[[torch.Tensor], Any]:
    """To the array's own library. One with no `from_dlpack` gets the tensor."""
    if hasattr(array, "__array_namespace__"):
        library = array.__array_namespace__()
    else:
        library = sys.modules.get(type(array).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", lambda tensor: tensor)


def _own_stream(array: Any) -> int | None:
    """The stream that its library is working on, if it says."""
    handle = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return 0 if handle == _LEGACY_STREAM else handle


def call(gemm: Callable[..., Any], arguments: Mapping[str, Any], stream: Any) -> Any:
    """`gemm(**arguments)` where `a` is another library's array, as the others may then be."""
    if not _is_array(a := arguments["a"]):
        raise InvalidInputError(
            f"a must be a torch tensor or a DLPack array, not {type(a).__name__}"
        )
    device = _device_of("a", a)
    stream = _own_stream(a) if stream is None else stream_handle(stream)
    with contextlib.nullcontext() if stream is None else driver.on_stream(stream, device):
        with torch.no_grad():
            results = gemm(**_imported("", arguments))
        if (out := arguments["out"]) is not None:
            listed = out if isinstance(out, list | tuple) else [out]
            return tuple(listed) if len(listed) > 1 else listed[0]
        export = _exporter(a)
        return tuple(map(export, results)) if isinstance(results, tuple) else export(results)
