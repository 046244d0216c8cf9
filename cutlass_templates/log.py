"""The package's logger, and counters of the work that this process has done."""

import logging
import sys
from collections import Counter

from cutlass_templates import settings

#: compiled (nvcc runs), tried (trials in the worker), benchmarked (contenders timed), tuned
#: (problems) and checked (past winners whose source had changed).
counters: Counter[str] = Counter()

_logger = logging.getLogger("cutlass_templates")
_warned: set[str] = set()


def logger() -> logging.Logger:
    """The standard logger, printing to stderr when CUTLASS_TEMPLATES_LOG is set."""
    if level := settings.log_level():
        _logger.setLevel(level.upper())
        if not _logger.hasHandlers():
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(logging.Formatter("[cutlass-templates] %(message)s"))
            _logger.addHandler(handler)
    return _logger


def warn_once(message: str, topic: str | None = None) -> None:
    """Given a topic, only the first message about it is shown."""
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        logger().warning("%s", message)
