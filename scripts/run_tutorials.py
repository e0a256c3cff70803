"""Execute the tutorials from top to bottom. Any error or warning is a failure."""

import argparse
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

TUTORIALS = Path(__file__).parents[1] / "tutorials"


def run(path, save):
    notebook, began = nbformat.read(path, 4), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        options = {"record_timing": False, "store_widget_state": False}
        NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                raise SystemExit(f"{path.name} warned:\n{output.text}")
        if cell.cell_type == "code":  # progress bars mean nothing once stored
            cell.outputs = [o for o in cell.outputs if "widget" not in str(list(o.get("data", ())))]
    if save:
        nbformat.write(notebook, path)
    print(f"{path.name}: {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "notebooks", nargs="*", type=Path, default=sorted(TUTORIALS.glob("*.ipynb"))
    )
    parser.add_argument("--save", action="store_true", help="store the outputs in the notebooks")
    options = parser.parse_args()
    for each in options.notebooks:
        run(each, options.save)
