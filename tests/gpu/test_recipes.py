"""The recipes of the manual."""

import pytest

from tests import recipes


@pytest.mark.parametrize("title", recipes.CASES)
def test_recipe(title, setting, monkeypatch, tmp_path):
    setting("FORCE", 1)
    monkeypatch.chdir(tmp_path)
    recipes.check(title, "cuda")
