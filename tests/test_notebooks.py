"""Every notebook runs from top to bottom, at the reduced size that DETONATION_QUICK selects."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
LARGEST_BYTES = 750_000

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(notebook, kind):
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def what_is_shown(notebook):
    """For each cell, its kinds of output: a plot that goes missing or shows twice changes them."""
    return [
        [sorted(output.data) for output in cell.outputs if "data" in output]
        for cell in cells(notebook, "code")
    ]


def test_there_are_six_in_order():
    assert [path.name[0] for path in NOTEBOOKS] == list("123456")


@each_notebook
def test_it_runs_and_shows_what_was_committed(path, tmp_path, monkeypatch):
    monkeypatch.setenv("DETONATION_QUICK", "1")
    monkeypatch.setenv("TQDM_DISABLE", "1")  # `make lab` installs the widgets that would show bars.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)  # The kernel then picks the inline one.
    notebook = nbformat.read(path, as_version=4)
    committed = what_is_shown(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert what_is_shown(notebook) == committed
    left_behind = {entry.name for entry in tmp_path.iterdir()}
    assert left_behind <= {".hypothesis"}  # Hypothesis makes that cache by itself.


@each_notebook
def test_it_reads_well_unopened(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    code = cells(notebook, "code")
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert path.stat().st_size < LARGEST_BYTES
    prose = "\n".join(cell.source for cell in cells(notebook, "markdown"))
    targets = re.findall(r"\]\((?!https://)([^)#]+)", prose)
    assert [target for target in targets if not (path.parent / target).exists()] == []
