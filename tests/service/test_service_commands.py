"""`artisan operators`."""

import json
import socket

import pytest
from sample_store import write_corpus

from artisan_dagster.cli.main import main


@pytest.fixture
def artisan(project, capsys):
    def run_command(*arguments, code=0):
        assert main(["--store", str(project.store), *map(str, arguments)]) == code
        captured = capsys.readouterr()
        return captured.err if code == 2 else captured.out

    return run_command


@pytest.mark.slow
def test_list_show_and_tables_commands(artisan):
    assert "dedup_exact@1" in artisan("operators", "list", "--kind", "deduplicator")
    listed = json.loads(artisan("operators", "list", "misbehaving", "--json"))["operators"]
    assert {item["provider"] for item in listed} == {"plugin:misbehaving-ops"}
    output = artisan("operators", "show", "versioned")
    assert output.startswith("versioned@2") and "required" in output
    assert "corpus/read" in artisan("operators", "tables")
    assert "Did you mean 'length_band'" in artisan("operators", "show", "lenght_band", code=2)


@pytest.mark.slow
def test_a_preview_prints_rows_as_text(artisan, project):
    output = artisan("operators", "preview", "length_band", project.corpus, "-p", "min_length=6")
    assert "Dropped: 3" in output and "length_out_of_band" in output
    assert "</script>\\x1b[2J" in output and "\x1b" not in output
    output = artisan("operators", "statistics", "length_band", "corpus/read", "--rows=40")
    assert sum(int(line.split()[1]) for line in output.splitlines() if line.endswith("#")) == 40
    output = artisan(
        "operators", "preview", "misbehaving", "corpus/read", "-p", "action=raise", code=1
    )
    assert "KeyError" in output
    output = artisan("operators", "preview", "length_band", "corpus/read", "--rows=9999", code=2)
    assert "2000" in output


@pytest.mark.slow
def test_every_listed_table_can_be_previewed_by_its_name(artisan):
    names = [
        item["label"] for item in json.loads(artisan("operators", "tables", "--json"))["inputs"]
    ]
    assert "corpus/read.ingest_rows" in names
    for name in names:
        assert "100 of 100 rows" in artisan("operators", "preview", "dedup_exact", name)
    output = artisan("operators", "preview", "dedup_exact", "corpus/read.ingest", code=2)
    assert "Did you mean 'corpus/read.ingest_rows'" in output
    assert "does not exist" in artisan("operators", "preview", "dedup_exact", "a/b.CSV.gz", code=2)


def test_a_histogram_log_scales_a_long_tail_and_counts_drops_per_threshold(artisan, tmp_path):
    lengths = [0, *range(1, 200, 2), 150_000]
    corpus = write_corpus(tmp_path, [None, *("x" * length for length in lengths)])
    output = artisan("operators", "statistics", "length_band", corpus, "-p", "min_length=10")
    bins = [line.replace(",", "").split() for line in output.splitlines()]
    starts, counts = ([int(b[index]) for b in bins[1:] if b and b[0].isdigit()] for index in (0, 1))
    ends = [*starts[1:], float("inf")]
    assert counts == [sum(a <= n < b for n in lengths) for a, b in zip(starts, ends, strict=True)]
    assert sum(counts) == 102 and max(counts) < 60
    assert "min_length drops what is below 10 or has no value: 7 of 103 rows." in output
    assert "max_length drops what is above 100000 or has no value: 2 of 103 rows." in output


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("spam", ["spam"]),
        ("1.50", ["1.50"]),
        ('[1, 2.0, "a"]', ["1", "2.0", "a"]),
        ("a,b", None),
        ("[a]", None),
    ],
)
def test_a_string_array_param_is_parsed_verbatim(artisan, text, values):
    arguments = ["validate", "metadata_value_filter", "-p", "column=n", "-p", f"values={text}"]
    output = json.loads(artisan("operators", *arguments, "--json", code=0 if values else 1))
    assert (output["params"] or {}).get("values") == values


def test_a_param_that_names_a_missing_file_is_not_valid(artisan, project):
    arguments = ["operators", "validate", "decontaminate", "-p"]
    assert artisan(*arguments, f"benchmark={project.corpus}") == "Valid.\n"
    output = artisan(*arguments, f"benchmark={project.corpus}.txt", code=1)
    assert output == f"input_not_found: benchmark: {project.corpus}.txt does not exist.\n"


@pytest.mark.slow
def test_validating_and_planning_an_upgrade(artisan, tmp_path):
    assert "level" in artisan("operators", "validate", "versioned@2", code=1)
    assert artisan("operators", "validate", "versioned@2", "-p", "level=1") == "Valid.\n"
    (recipe := tmp_path / "recipe.yaml").write_text("steps: [versioned@1, versioned@3]")
    assert "version_unavailable" in artisan("operators", "validate", recipe, code=1)
    assert "1. versioned@1 -> 2" in artisan("operators", "upgrade-plan", recipe)


def test_revoking_and_allowing(artisan):
    assert "not_allowed" in artisan(
        "operators", "revoke", "misbehaving-ops", "--reason", "Too loud."
    )
    assert "misbehaving-ops==1.0" in artisan(
        "operators", "allow", "misbehaving-ops==2", "--reason=.", code=2
    )
    assert "reason_required" in artisan(
        "operators", "allow", "misbehaving-ops", "--reason=", code=2
    )
    artisan("operators", "allow", "Misbehaving_Ops==1.0:misbehaving", "--reason", "Quiet now.")
    output = artisan("operators", "allowlist")
    assert "versioned@2" in output and output.index("Quiet now.") < output.index("Too loud.")


def test_a_revoke_in_the_wrong_store_is_rejected(artisan, tmp_path):
    arguments = ["operators", "revoke", "misbehaving-ops", "--reason=Too loud."]
    output = artisan(*arguments, "--store", tmp_path / "other", code=2)
    assert f"{tmp_path / 'other'} has never allowed misbehaving-ops" in output
    assert not (tmp_path / "other").exists()


def test_serve_reports_a_busy_port_and_a_missing_directory(artisan, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "another --port" in artisan("serve", "--port", busy.getsockname()[1], code=2)
    assert "65535. Choose" in artisan("serve", "--port=99999", code=2)
    error = artisan("serve", "--port=0", "--folder", tmp_path / "absent", code=2)
    assert "not a directory" in error
