"""The tutorial runs in a real kernel, and renders its images."""

import nbformat
import pytest
from nbclient import NotebookClient
from repository import ROOT

TUTORIAL = ROOT / "docs" / "tutorial.ipynb"


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path):
    notebook = nbformat.read(TUTORIAL, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.output_type == "error"] == []
    printed = "".join(output.get("text", "") for output in outputs)
    assert "41 items, 1 executed, 40 cached" in printed and "'well_40']" in printed
    mime_types = [mime_type for output in outputs for mime_type in output.get("data", ())]
    assert (mime_types.count("image/svg+xml"), mime_types.count("image/png")) == (2, 1)
    assert (tmp_path / "runs" / "tutorial" / "fast" / "well_40.csv").exists()
