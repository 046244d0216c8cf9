"""The manual says what the code says, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

from docs import make_api

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("cutlass_templates/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    strings = "\0".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    tables = re.findall(
        r"\| message \|.*?\n\n", (ROOT / "docs/troubleshooting.md").read_text(), re.S
    )
    cells = re.findall(r"^\| (`.*?) \|", "".join(tables), re.M)
    quoted = [x.removesuffix(" …") for x in re.findall("`(.*?)`", "".join(cells))]
    assert len(quoted) > 25
    assert [each for each in quoted if each not in strings] == []


def test_every_setting_is_documented():
    code = (ROOT / "cutlass_templates/settings.py").read_text()
    read = set(re.findall(r'_(?:text|path|choice|flag)\("(\w+)"', code))
    assert read == set(
        re.findall(r"^\| `([A-Z_]+)`", (ROOT / "docs/settings.md").read_text(), re.M)
    )


def test_the_api_reference_is_what_the_docstrings_say():
    assert make_api.PAGE.read_text() == make_api.render(), "run python docs/make_api.py"


def test_the_files_that_the_guides_name_exist():
    paths = [path.as_posix() for path in ROOT.glob("[!.]*/**/*.py")]
    guides = "".join((ROOT / x).read_text() for x in ("CONTRIBUTING.md", "docs/architecture.md"))
    named = re.findall(r"`([\w/]+\.py)`", guides)
    assert len(named) > 20
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in paths)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / name if name else page).read_text()
        titles = (re.sub(r"[^\w -]", "", x.lower()) for x in re.findall("^#+ (.*)", text, re.M))
        assert not anchor or anchor in [each.replace(" ", "-") for each in titles], name
