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
