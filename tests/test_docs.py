"""The manual's code runs, its links lead somewhere, and it names the whole interface."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import detonation
import simulator

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code_of(page):
    blocks = re.findall(r"^([^\n]*)\n```python\n(.*?)^```", page.read_text(), re.M | re.S)
    return "\n".join(code for before, code in blocks if not before.startswith("<!-- not run:"))


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=name_of)
def test_code_runs(page, tmp_path):
    # In a process of its own, since a page may start a process group.
    (tmp_path / "page.py").write_text(code_of(page))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    command = [sys.executable, "page.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if page.name not in PAGES[0].read_text()] == []


@pytest.mark.parametrize(("prefix", "package"), [("dt", detonation), ("sim", simulator)])
def test_interface_page_names_everything_public(prefix, package):
    named = re.findall(rf"`{prefix}\.(\w+)", (ROOT / "docs/interface.md").read_text())
    assert set(named) == set(package.__all__)
