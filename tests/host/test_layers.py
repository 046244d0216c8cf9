"""The rules of the layering that import-linter cannot state."""

import re
from pathlib import Path

import pytest

import cutlass_templates as ct
from cutlass_templates import compat, settings

PACKAGE = Path(ct.__file__).parent


def users_of(pattern):
    paths = (path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text()))
    return {path.relative_to(PACKAGE).parts[0] for path in paths}


def test_only_one_module_knows_the_private_names_of_torch():
    private = r"\b(torch|aten)(\.\w+)*(\._[a-zA-Z]| import _)|\._(erased|schema)\b"
    assert users_of(private) == {"compat.py"}


def test_the_installed_torch_has_them_all():
    assert compat.missing() == []


def test_only_settings_reads_the_environment():
    assert users_of(r"\benviron\b|getenv") == {"settings.py"}


def test_every_public_name_loads():
    assert [getattr(ct, name).__name__ for name in ct.__all__] == ct.__all__


@pytest.mark.parametrize("name", ["EFFORT", "FORCE", "JOBS", "TRIAL_SECONDS"])
def test_a_bad_setting_is_named(setting, name):
    setting(name, "lots")
    with pytest.raises(ct.InvalidInputError, match=f"CUTLASS_TEMPLATES_{name} is 'lots'"):
        getattr(settings, name.lower())()
