"""The exceptions that this package raises on purpose."""


class CutlassTemplatesError(Exception):
    """The base of all our errors."""


class InvalidInputError(CutlassTemplatesError, ValueError):
    """An argument, an epilogue or a setting is wrong."""


class CantImplementError(CutlassTemplatesError):
    """The request makes sense, but this template or config cannot serve it."""


class TooFewSMsError(CantImplementError):
    """The stream's green context cannot hold at once the CTAs that wait for one another."""


class OtherSizesError(CantImplementError):
    """A user's kernel was tuned at other sizes, and is not known to be right at those of a call."""


class CapturingError(CantImplementError):
    """A kernel must be checked before it runs, which a CUDA graph capture does not allow."""


class BuildError(CutlassTemplatesError):
    """There is no binary: the toolchain is missing, it failed, or the cache is frozen."""


class FrozenMissError(BuildError):
    """The cache lacks something, and is frozen."""


class DeviceError(CutlassTemplatesError):
    """There is no usable GPU, or the CUDA driver refused a call."""


def require(condition: object, reason: str) -> None:
    """Raises CantImplementError with the reason, unless the condition holds."""
    if not condition:
        raise CantImplementError(reason)
