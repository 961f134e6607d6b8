"""Executes the notebooks that are named, or all, in place.

`jupyter execute` would also stamp each cell with the time.
"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

os.environ["TQDM_DISABLE"] = "1"  # With ipywidgets, progress bars would be saved as outputs.
for path in map(Path, sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb"))):
    print(path.name, flush=True)
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    nbformat.write(client.execute(cwd=path.parent), path)
