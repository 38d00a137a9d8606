"""The protein pipeline, on UniProt sequences and the real phmmer."""

import csv
import gzip
import io
import subprocess

import pytest
from sample_operations import get_counts
from slurm_commands import (
    get_artifact_ids,
)

from operators.proteins import DATABASE, QUERIES, protein_families

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]
COUNT = 5
SHELL_LOOP = r"""
zcat "$1" | awk -v limit="$3" '/^>/ { if (++n > limit) exit; split($1, f, "|") } { print > f[2] ".fa" }'
for query in *.fa; do
  phmmer --cpu 0 -E 1e-5 -o /dev/null --tblout hits "$query" "$2"
  hits=$(grep -vc '^#' hits)
  if [ "$hits" -ge 10 ]; then echo "${query%.fa} $hits"; fi
done
"""


def test_slurm_the_local_backend_and_a_shell_loop_agree(new_pipeline, tmp_path):
    local = new_pipeline(delta_root=tmp_path / "local")
    on_slurm = new_pipeline(backend="slurm")

    for pipeline in (local, on_slurm):
        protein_families(pipeline, limit=COUNT)

    assert on_slurm and get_counts(on_slurm[1]) == (COUNT, 0, 0)
    assert on_slurm[1].metadata["slurm"]["jobs"]
    for index, role in enumerate(["proteins", "scores", "passthrough", "table"]):
        assert get_artifact_ids(on_slurm[index], role) == get_artifact_ids(local[index], role)
    loop = ["bash", "-c", SHELL_LOOP, "loop", QUERIES, DATABASE, str(COUNT)]
    stdout = subprocess.run(loop, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    rows = list(csv.DictReader(io.StringIO(on_slurm[3].artifacts("table")[0].content.decode())))
    assert sorted(f"{row['protein']} {row['hits']}" for row in rows) == sorted(stdout.splitlines())
    assert 0 < len(rows) < COUNT


def test_a_protein_added_to_the_file_is_the_only_one_searched(new_pipeline, tmp_path):
    records = [
        f">{text}" for text in gzip.decompress(QUERIES.read_bytes()).decode().split(">")[1:4]
    ]
    queries, database = tmp_path / "queries.fasta", tmp_path / "database.fasta"
    database.write_text("".join(records))
    queries.write_text("".join(records[1:]))
    protein_families(new_pipeline(), queries, database, min_hits=1)
    queries.write_text("".join(records))

    protein_families(rerun := new_pipeline(), queries, database, min_hits=1)

    assert (get_counts(rerun[1]), rerun[2].total_count) == ((1, 2, 0), 3)


def test_the_table_keeps_a_name_with_a_slash(pipeline, tmp_path):
    fasta = tmp_path / "one.fasta"
    fasta.write_text(">a/b,c words\nMKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQAPILSRVGDGTQDNLSG\n")

    protein_families(pipeline, fasta, fasta, min_hits=1)

    rows = csv.DictReader(io.StringIO(pipeline[3].artifacts("table")[0].content.decode()))
    assert [row["protein"] for row in rows] == ["a/b,c"]
