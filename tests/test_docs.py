"""The manual's code runs, its links lead somewhere, and it names the whole interface."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import typer

import detonation
import reference
import simulator
from reference import conformance
from simulator import verification
from simulator.cli import build_app
from tests.support.processes import run_forked

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
INTERFACE = (ROOT / "docs/interface.md").read_text()
PREFIXES = {"dt": detonation, "sim": simulator}
COMMANDS = typer.main.get_command(build_app()).commands


def code_of(page):
    blocks = re.findall(r"^([^\n]*)\n```python\n(.*?)^```", page.read_text(), re.M | re.S)
    return "\n".join(code for before, code in blocks if not before.startswith("<!-- not run:"))


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=name_of)
def test_code_runs(page, tmp_path):
    # In a process of its own, since a page may start a process group.
    (tmp_path / "page.py").write_text(code_of(page))
    status, errors = run_forked(tmp_path, runpy.run_path, "page.py", None, "__main__")
    assert status == 0, errors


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


def test_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < 21_000


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("prefix", PREFIXES)
def test_interface_page_names_everything_public(prefix):
    assert set(re.findall(rf"`{prefix}\.(\w+)", INTERFACE)) == set(PREFIXES[prefix].__all__)


def test_interface_page_gives_the_real_arguments():
    calls = re.findall(r"`(dt|sim)\.(\w+)\((.*?)\)`", INTERFACE)
    assert calls
    for prefix, name, written in calls:
        real = list(inspect.signature(getattr(PREFIXES[prefix], name)).parameters)
        assert written.split(", ") == real[: written.count(",") + 1], name


def test_interface_page_names_every_command():
    assert set(COMMANDS) <= set(re.findall(r"`(\w+)`", INTERFACE.split("## Commands")[1]))


def test_conformance_page_names_everything_public():
    named = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/conformance.md").read_text()))
    members = [name for name in vars(conformance.Adapter) if not name.startswith("_")]
    public = {*reference.__all__, *conformance.__all__, *verification.__all__}
    assert {*public, *members, *conformance.CHECKS} - named == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_have_the_flags_that_are_shown(page):
    text = page.read_text().replace("\\\n", "")
    for name, rest in re.findall(r"(?:detonation|-m simulator) ([a-z]+) ([^`#\n]*)", text):
        if shown := {word for word in rest.split() if word.startswith("-")} - {"--help"}:
            assert shown <= {flag for option in COMMANDS[name].params for flag in option.opts}
