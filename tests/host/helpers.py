import contextlib
import ctypes
import time
from types import SimpleNamespace

import pytest

from cutlass_templates.cli.main import main


def command(capsys, *arguments):
    """Runs `cutlass-templates` in this process."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr("sys.argv", ["cutlass-templates", *map(str, arguments)])
        main()
    out, err = capsys.readouterr()
    return SimpleNamespace(status=ending.value.code, out=out, err=err)


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def snapshot(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@contextlib.contextmanager
def heeding_permissions():
    """Root gives up its right to ignore permissions, in this thread and those that it starts."""
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    rights = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, rights) == 0
    effective = rights[0]
    try:
        rights[0] &= ~0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
        assert libc.capset(header, rights) == 0
        yield
    finally:
        rights[0] = effective
        libc.capset(header, rights)
