"""The docs' examples that need Slurm or an external tool print their documented output."""

import pytest
from doc_examples import ROOT, parametrize_pages_with, run_examples


@pytest.mark.slurm
@parametrize_pages_with("python slurm")
def test_the_examples_run_on_the_cluster(cluster, page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run_examples(page, "python slurm", tmp_path)
