"""The tutorial works as it is written, and the API reference follows the source."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.pages import run_page

ROOT = Path(__file__).parents[2]


def test_the_tutorial_runs_and_prints_what_it_shows(make_node, cli, capsys, tmp_path, monkeypatch):
    make_node()
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    printed = run_page("tutorial.md", cli, capsys)
    assert re.search(r"photos/ +96 ", printed["tiercache ls"])
    assert "tutorial" in printed["tiercache cost --by job"]


@pytest.fixture(scope="module")
def api():
    script = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_api.py")))
    script.modules = script.public_modules()
    return script


@pytest.mark.slow
def test_the_api_reference_is_current(api):
    assert api.PAGE.read_text() == api.page(api.modules), "a public docstring or signature changed: run `make docs`"


def test_public_docstrings_name_their_arguments(api):
    """A docstring may leave arguments to another class that it names in full."""
    unexplained = []
    for module in api.modules:
        for item in (module[name] for name in module.exports if name not in ("__version__", "Cache")):
            text = item.docstring.value
            others = re.findall(r"`(tiercache_adapters\.\w+\.\w+)`", text)
            text += "".join(module.modules_collection[other].docstring.value for other in others)
            names = [parameter.name for parameter in api.parameters(item)]
            unexplained += [(item.path, name) for name in names if not re.search(rf"\b{name}\b", text)]
    assert unexplained == []


def test_links_to_sections_lead_to_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (page.parent / target if target else page, anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for target, anchor in re.findall(r"\]\(([\w/.]+\.md)?#([^)]+)\)", page.read_text())
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []
