"""Recipes in pipelines, in Dagster and on the command line."""

import gzip
import inspect
import io
import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import dagster as dg
import duckdb
import polars as pl
import pytest
from polling import wait_until
from sample_row_operators import VALID_OPERATORS, Lower, read_jsonl, write_jsonl

from artisan_dagster import (
    ExportRows,
    IngestData,
    IngestRows,
    OperatorManifest,
    OperatorResult,
    RowOperator,
    RowTable,
    build_asset_job,
    build_definitions,
    build_recipe,
    export_files,
    export_rows,
    gc,
    operation,
    plan,
    row_operation,
    verify,
)
from artisan_dagster.artifacts.registry import load_artifact
from artisan_dagster.cli.main import main

SAMPLE_OPERATORS_DIRECTORY = str(Path(inspect.getfile(Lower)).parent)
TEXTS = ["  The cat sat. ", "no", "The cat sat.", "A dog\tran by.", "?!?!?!?!", "The cat sat."]
ROWS = [{"id": index + 1, "text": text} for index, text in enumerate(TEXTS)]


def make_recipe(min_ratio=0.5, **settings):
    steps = [
        {"operator": "normalize_whitespace@1"},
        {"operator": "length_band@1", "params": {"column": "text", "min_length": 5}},
        {"operator": "dedup_exact@1"},
        {"operator": "alnum_ratio@1", "params": {"min_ratio": min_ratio}},
    ]
    return {
        "name": "clean",
        "content_columns": ["text"],
        "shard_rows": 2,
        "steps": steps,
    } | settings


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", ROWS)


@pytest.fixture
def artisan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        exit_code = main([*map(str, arguments), "--store", "delta"])
        printed = capsys.readouterr()
        assert exit_code == code, printed.err
        return printed.out + printed.err * bool(code)

    Path("clean.yaml").write_text(json.dumps(make_recipe()))
    return run


def get_executed_counts(result):
    return [step["executed_count"] for step in result.metadata["inner_steps"]]


@pytest.mark.slow
def test_changing_the_last_step_reruns_only_that_step(corpus, new_pipeline):
    first = new_pipeline().run(build_recipe(make_recipe()), [corpus])
    assert get_executed_counts(first) == [1, 3, 3, 3, 3]
    assert get_executed_counts(new_pipeline().run(build_recipe(make_recipe()), [corpus])) == [0] * 5
    changed = new_pipeline().run(build_recipe(make_recipe(0.0)), [corpus])
    assert get_executed_counts(changed) == [0, 0, 0, 0, 3]
    assert changed.reasons == ["clean.alnum_ratio: params.min_ratio 0.5 -> 0.0"]
    assert RowTable.of(first).num_rows == 2 and RowTable.of(changed).num_rows == 3

    expanded = new_pipeline()
    expanded.expand(build_recipe(make_recipe()), [corpus])
    assert [step.executed_count for step in expanded] == [0] * 5
    assert expanded[-1].artifacts("rows").ids == first.artifacts("rows").ids


@pytest.mark.slow
def test_a_new_file_executes_only_its_shards_in_row_scope(corpus, tmp_path, new_pipeline):
    new_pipeline().run(build_recipe(make_recipe()), [corpus])
    extra = write_jsonl(tmp_path / "more.jsonl", [{"id": 7, "text": "Something else."}])
    assert get_executed_counts(
        new_pipeline().run(build_recipe(make_recipe()), [corpus, extra])
    ) == [1, 1, 1, 4, 1]


def write_small_files(directory, numbers):
    """Write files with rows that repeat across files. Some files have an extra column."""
    directory.mkdir(exist_ok=True)
    for n in numbers:
        extra = {"note": n} if n % 20 == 10 else {}
        rows = [{"text": f" Text number {(n + index) % 50}"} | extra for index in range(n % 7)]
        write_jsonl(directory / f"{n:03}.jsonl", rows)
    return directory


@pytest.mark.slow
def test_compaction_changes_no_row_and_no_event(tmp_path, delta_root, new_pipeline):
    directory = write_small_files(tmp_path / "in", range(1, 60))
    combined, uncompacted = (
        new_pipeline().run(build_recipe(make_recipe(shard_rows=size)), [directory])
        for size in (60, 6)
    )
    sizes = RowTable.stored(delta_root, "clean.ingest_rows", combined.record.run_id).shard_rows
    assert len(sizes) < 12 and max(sizes) <= 60 and get_executed_counts(uncompacted)[1] > 40
    tables = RowTable.of(combined), RowTable.of(uncompacted)
    assert tables[0].to_arrow().equals(tables[1].to_arrow()) and tables[0].num_rows == 50
    assert tables[0].events().equals(tables[1].events())
    assert verify(delta_root).problems == []


@pytest.mark.slow
def test_a_compacted_shard_descends_from_its_files_and_few_are_recomputed(
    tmp_path, delta_root, new_pipeline
):
    directory, steps = tmp_path / "in", make_recipe(shard_rows=60, steps=["normalize_whitespace@1"])
    new_pipeline().run(build_recipe(steps), [write_small_files(directory, range(1, 200))])
    write_jsonl(directory / "100b.jsonl", [{"text": "Something else."}])
    grown = new_pipeline().run(build_recipe(steps), [directory])
    assert get_executed_counts(grown)[0] == 1 and get_executed_counts(grown)[1] <= 2 < len(
        grown.artifacts("rows")
    )

    ingest = RowTable.stored(delta_root, "clean.ingest_rows")
    catalog = ingest.catalog
    for shard in catalog.iter_records(catalog.read_stream(ingest.stream), lineage=True):
        files = {
            f"{name}.jsonl" for name in catalog.describe_artifacts(shard.parents, "name")["name"]
        }
        assert set(load_artifact(shard).read()["_dw_source_id"].to_pylist()) <= files

    gc(delta_root, apply=True)
    (directory / "100b.jsonl").unlink()
    shrunk = new_pipeline().run(build_recipe(steps), [directory])
    assert RowTable.of(shrunk).num_rows == RowTable.of(grown).num_rows - 1
    assert verify(delta_root).problems == []


@pytest.mark.slow
def test_why_distinguishes_compacted_files_with_the_same_name(
    tmp_path, delta_root, new_pipeline, capsys
):
    for n in range(40):
        (directory := tmp_path / "in" / f"day{n:02}").mkdir(parents=True)
        write_jsonl(directory / "part.jsonl", [{"text": f"The text of day {n}"}] * (1 + n % 3))
    result = new_pipeline().run(build_recipe(make_recipe(shard_rows=1000)), [tmp_path / "in/*/*"])
    assert get_executed_counts(result)[1] < 10
    assert main(["why", "day07/part.jsonl:2", "--store", str(delta_root)]) == 0
    output = capsys.readouterr().out
    assert set(re.findall(r"day ?(\d+)", output)) == {"07", "7"} and "day07/part.jsonl:1" in output


def test_why_distinguishes_malformed_lines_in_files_with_the_same_name(
    tmp_path, delta_root, new_pipeline, capsys
):
    for directory, line in {"a": "{bad", "b": '{"text": "A good line."}', "c": "{bad"}.items():
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "x.jsonl").write_text(line)
    result = new_pipeline().run(
        build_recipe(make_recipe(on_malformed="drop")), [tmp_path / "?/x.jsonl"]
    )
    assert RowTable.of(result).events()["row_key"].n_unique() == 2

    def count_drops(location):
        code = main(["why", location, "--store", str(delta_root)])
        return code, capsys.readouterr().out.count("malformed_line")

    results = [count_drops(f"{prefix}x.jsonl:1") for prefix in ("a/", "b/", "c/", "", "nowhere/")]
    assert results == [(0, 1), (0, 0), (0, 1), (0, 2), (2, 0)]


def test_an_edit_to_an_operators_code_reruns_it(corpus, new_pipeline):
    def run(mark):
        class Marked(RowOperator):
            manifest = OperatorManifest(name="marked", version="1", kind="labeler")

            def run(self, batch, params, ctx):
                return OperatorResult(batch.append_column("mark", [[mark] * batch.num_rows]))

        composite = build_recipe(make_recipe(steps=["marked@1"]), operators=[Marked()])
        result = new_pipeline().run(composite, [corpus])
        return get_executed_counts(result)[1], RowTable.of(result).to_polars()["mark"][0]

    assert [run("a"), run("a"), run("b")] == [(3, "a"), (0, "a"), (3, "b")]


def test_a_plan_predicts_a_recipe_and_writes_no_file(corpus, tmp_path, delta_root, new_pipeline):
    def make_pipeline_function(min_ratio):
        def pipeline_function(pipeline):
            rows = pipeline.expand(build_recipe(make_recipe(min_ratio)), [corpus]).output("rows")
            pipeline.run(ExportRows, rows, {"path": str(tmp_path / "out.csv")})

        return pipeline_function

    make_pipeline_function(0.5)(new_pipeline())
    (tmp_path / "out.csv").unlink()
    assert not any(
        step.will_run for step in plan(make_pipeline_function(0.5), delta_root, name="test")[:5]
    )
    assert [
        step.will_run for step in plan(make_pipeline_function(0.1), delta_root, name="test")[:5]
    ] == [0] * 4 + [3]
    assert not (tmp_path / "out.csv").exists()


@operation
def line_count(table: Path) -> dict:
    return {"rows": pl.read_parquet(table).height}


@pytest.mark.slow
def test_dropped_rows_are_in_no_view_of_a_shard(corpus, tmp_path, delta_root, pipeline):
    result = pipeline.run(build_recipe(make_recipe()), [corpus])
    expected = RowTable.of(result).shard_rows
    assert sum(expected) == 2
    assert [
        pl.read_parquet(io.BytesIO(s.content)).height for s in result.artifacts("rows")
    ] == expected
    counted = pipeline.run(line_count, result.output("rows"))
    assert [metric.values["rows"] for metric in counted.artifacts("metrics")] == expected
    export_files(delta_root, "clean", tmp_path / "out", role="rows")
    assert pl.read_parquet(tmp_path / "out" / "*.parquet").height == 2


@pytest.mark.slow
def test_filters_store_no_second_copy_and_survive_gc(tmp_path, delta_root, new_pipeline):
    rng = random.Random(0)
    rows = [{"id": index, "text": rng.randbytes(rng.randrange(900)).hex()} for index in range(6000)]
    path = write_jsonl(tmp_path / "large.jsonl", rows)

    def run(min_ratio):
        steps = [
            {"operator": "length_band@1", "params": {"min_length": min_ratio}},
            "dedup_exact@1",
        ]
        with new_pipeline() as pipeline:
            return pipeline.run(build_recipe(make_recipe(steps=steps, shard_rows=3000)), [path])

    run(100)
    table = RowTable.of(run(500))
    assert len(list((delta_root / "blobs").glob("*/*"))) == 2
    gc(delta_root, apply=True)
    kept = [row for row in rows if len(row["text"]) >= 500]
    assert table.to_arrow(["id", "text"]).to_pylist() == kept
    indices = rng.choices(range(len(kept)), k=20)
    assert table.take(indices, ["id", "text"]).to_pylist() == [kept[index] for index in indices]
    assert get_executed_counts(run(500)) == [0, 0, 0] and verify(delta_root).ok

    next((delta_root / "blobs").glob("*/*")).unlink()
    assert RowTable.of(run(500)).to_arrow(["id", "text"]).to_pylist() == kept


@pytest.mark.slow
def test_a_recipe_takes_stored_files_and_tables(corpus, pipeline):
    expected = RowTable.of(pipeline.run(build_recipe(make_recipe()), [corpus])).to_arrow()
    files = pipeline.run(IngestData, [corpus]).output("data")
    table = pipeline.run(IngestRows, files, {"content_columns": ["text"]}).output("rows")
    for source in (files, table):
        assert (
            RowTable.of(pipeline.run(build_recipe(make_recipe()), source))
            .to_arrow()
            .equals(expected)
        )
    other = pipeline.run(build_recipe(make_recipe(content_columns=["id"])), table)
    assert "keyed by ['text']" in other.failures[0].error


def test_a_row_step_rejects_shards_from_two_tables(corpus, tmp_path, pipeline):
    tables = [
        pipeline.run(IngestRows, [path], {"content_columns": ["text"]}).output("rows")
        for path in (corpus, write_jsonl(tmp_path / "again.jsonl", ROWS))
    ]
    pooled = pipeline.run(row_operation(Lower()), tables)
    assert pooled.status == "failed" and "one table" in pooled.failures[0].error
    combined = RowTable.of(pipeline.run(build_recipe(make_recipe()), tables))
    assert combined.funnel()[0]["rows_in"] == 12 and combined.num_rows == 2


def test_every_dropped_row_can_be_queried_in_sql(corpus, delta_root, pipeline):
    table = RowTable.of(pipeline.run(build_recipe(make_recipe()), [corpus]))
    events = pl.read_delta(str(delta_root / "row_events"))  # noqa: F841
    dropped = duckdb.sql(
        "select operator, reason_code, statistic_name, count(*) from events "
        "where kind = 'dropped' and reason <> '' group by all order by 1"
    ).fetchall()
    assert [(row[0], row[3]) for row in dropped] == [
        ("alnum_ratio@1", 1),
        ("dedup_exact@1", 2),
        ("length_band@1", 1),
    ]
    assert all(map(all, dropped)) and table.num_rows + 4 == len(ROWS)
    short = table.events(pl.col("operator") == "length_band@1").row(0, named=True)
    assert (short["statistic_value"], json.loads(short["threshold"])["value"]) == (2, 5)


LATE_TYPED_ROWS = [
    {
        "id": index,
        "text": f"Row number {index % 7}.",
        "note": None if index < 4 else "late",
        "n": index / 2 if index > 5 else index,
    }
    for index in range(10)
]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.csv", "out.parquet"])
def test_curating_an_exported_table_changes_nothing(name, tmp_path, pipeline):
    composite = build_recipe(make_recipe())
    first = RowTable.of(
        pipeline.run(composite, [write_jsonl(tmp_path / "late.jsonl", LATE_TYPED_ROWS)])
    )
    export_rows(first, tmp_path / name)
    again = RowTable.of(pipeline.run(composite, [tmp_path / name]))
    column_names = [*LATE_TYPED_ROWS[0], "_dw_row_key"]
    assert first.num_rows == 7 and again.events().is_empty()
    assert again.to_arrow(column_names).equals(first.to_arrow(column_names))


@pytest.mark.slow
def test_an_operator_that_prints_does_not_corrupt_json_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "late.jsonl", LATE_TYPED_ROWS)
    Path("custom.py").write_text("from sample_row_operators import Vowel\nprint('loading')\n")
    Path("custom.yaml").write_text(json.dumps(make_recipe(steps=["vowel@1"])))
    command = [sys.executable, "-m", "artisan_dagster.cli", "curate", "custom.yaml", "late.jsonl"]
    command += ["--operators", "custom.py:Vowel", "--json"]
    env = os.environ | {"PYTHONPATH": SAMPLE_OPERATORS_DIRECTORY}
    completed = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert json.loads(completed.stdout)["success"] and "loading" in completed.stderr


@pytest.mark.slow
def test_a_resumed_run_matches_an_uninterrupted_run(tmp_path, artisan):
    write_jsonl(tmp_path / "late.jsonl", LATE_TYPED_ROWS)
    Path("custom.py").write_text(
        "import os, time\nfrom sample_row_operators import Vowel\n"
        "class Stalling(Vowel):\n"
        "    def run(self, batch, params, ctx):\n"
        "        if batch['id'][0].as_py() == 8 and os.path.exists('stall'):\n"
        "            open('stalled', 'w').close()\n"
        "            time.sleep(60)\n"
        "        return super().run(batch, params, ctx)\n"
    )
    Path("custom.yaml").write_text(json.dumps(make_recipe(steps=["vowel@1", "dedup_exact@1"])))
    Path("stall").touch()
    command = [sys.executable, "-m", "artisan_dagster.cli", "curate", "custom.yaml", "late.jsonl"]
    command += ["--operators", "custom.py:Stalling"]
    env = os.environ | {"PYTHONPATH": SAMPLE_OPERATORS_DIRECTORY}
    with subprocess.Popen([*command, "--out", "resumed.parquet"], env=env) as process:
        wait_until(lambda: Path("stalled").exists() or process.poll() is not None)
        assert process.poll() is None
        process.send_signal(signal.SIGKILL)
    assert not Path("resumed.parquet").exists()
    Path("stall").unlink()
    for name, store in (("resumed", "runs/delta"), ("uninterrupted", "other")):
        files = ["--out", f"{name}.parquet", "--events", f"{name}.jsonl", "--store", store]
        subprocess.run([*command, *files], env=env, check=True, capture_output=True)
    assert pl.read_parquet("uninterrupted.parquet")["note"].to_list() == [None] * 4 + ["late"] * 3
    for extension in ("parquet", "jsonl"):
        assert (
            Path(f"resumed.{extension}").read_bytes()
            == Path(f"uninterrupted.{extension}").read_bytes()
        )


def test_curate_writes_rows_and_events_and_prints_the_funnel(corpus, artisan):
    printed = artisan(
        "curate", "clean.yaml", corpus, "--out", "o/out.jsonl", "--events", "e.csv.gz"
    )
    assert [row["text"] for row in read_jsonl("o/out.jsonl")] == ["The cat sat.", "A dog ran by."]
    assert set(read_jsonl("o/out.jsonl")[0]) == {"id", "text"}
    assert "exact_duplicate 2" in printed and "6 rows in, 2 out" in printed
    events = pl.read_csv(gzip.decompress(Path("e.csv.gz").read_bytes()))
    assert events["kind"].to_list() == ["changed"] * 2 + ["dropped"] * 4
    funnel = json.loads(artisan("curate", "clean.yaml", corpus, "--json"))["funnel"]
    assert [(step["rows_out"], step["cached"]) for step in funnel] == [
        (n, True) for n in (6, 6, 5, 3, 2)
    ]


@pytest.mark.slow
def test_curate_reports_invalid_input_and_writes_nothing(corpus, artisan):
    def run_failing_recipe(changed, *extra, code=1):
        Path("bad.yaml").write_text(json.dumps(changed))
        return artisan("curate", "bad.yaml", corpus, "--out", "out.jsonl", *extra, code=code)

    assert "Did you mean 'text'" in run_failing_recipe(make_recipe(content_columns=["txet"]))
    assert "no_content_columns" in run_failing_recipe(make_recipe(content_columns=[]))
    misspelt = {"operator": "length_band@1", "params": {"column": "Text"}}
    assert "Did you mean 'text'" in run_failing_recipe(make_recipe(steps=[misspelt]))
    assert "would replace an input" in run_failing_recipe(make_recipe(), "--events", corpus, code=2)
    write_jsonl("bench.jsonl", ROWS[:1])
    checked = make_recipe(
        steps=[{"operator": "decontaminate@1", "params": {"benchmark": "bench.jsonl"}}]
    )
    assert "would replace an input" in run_failing_recipe(
        checked, "--events", "bench.jsonl", code=2
    )
    assert ".xlsx" in run_failing_recipe(make_recipe(), "--events", "events.xlsx", code=2)
    with open(corpus, "a") as file:
        file.write('{"id": 7, "text": "cut\n')
    output = run_failing_recipe(make_recipe())
    assert "corpus.jsonl" in output and "line 7" in output
    assert not Path("out.jsonl").exists()

    assert "malformed_line 1" in artisan("curate", "clean.yaml", corpus, "--on-malformed", "drop")
    assert "malformed_line" in artisan("why", "corpus.jsonl:7")


def test_an_empty_table_is_still_written(corpus, artisan):
    steps = [
        {"operator": "length_band@1", "params": {"min_length": 99}},
        "dedup_minhash@1",
        "split@1",
    ]
    Path("none.yaml").write_text(json.dumps(make_recipe(steps=steps)))
    assert "6 rows in, 0 out" in artisan("curate", "none.yaml", corpus, "--out", "out.csv")
    assert Path("out.csv").read_text().split() == ["id,text"]


def test_an_empty_table_may_lack_a_required_column(corpus, pipeline):
    steps = [
        {"operator": "length_band@1", "params": {"min_length": 99}},
        "vowel@1",
        {"operator": "length_band@1", "params": {"column": "vowel_0"}},
        {"operator": "dedup_exact@1", "params": {"column": "vowel_0"}},
    ]
    result = pipeline.run(
        build_recipe(make_recipe(steps=steps), operators=VALID_OPERATORS), [corpus]
    )
    assert result.success and RowTable.of(result).num_rows == 0


@pytest.mark.slow
def test_why_follows_a_row_through_its_new_key(corpus, artisan):
    artisan("curate", "clean.yaml", corpus)

    def explain_row(name):
        return json.loads(artisan("why", name, "--json"))["rows"]

    (dog,) = explain_row("corpus.jsonl:4")
    (change,) = dog["events"]
    assert (dog["outcome"], change["kind"]) == ("kept", "changed")
    assert change["new_row_key"] != dog["row_key"]
    for name in ("id=4", dog["row_key"][:8], f"{change['new_row_key']}#0", "text=A dog ran by."):
        assert explain_row(name) == [dog]

    cats = explain_row("text=The cat sat.")
    (survivor,) = (cat["source"] for cat in cats if cat["outcome"] == "kept")
    assert [cat["events"][-1]["related"] for cat in cats if cat["outcome"] == "dropped"] == [
        survivor
    ] * 2
    printed = artisan("why", "id=2")
    assert "dropped by 'clean.length_band'" in printed and "= 2" in printed
    assert "FILE:LINE" in artisan("why", "corpus.jsonl:99", code=2)
    assert "Did you mean 'text'" in artisan("why", "txet=1", code=2)


def test_why_finds_a_value_of_either_type_in_a_mixed_column(artisan):
    write_jsonl("mixed.jsonl", [{"text": "a", "n": "42"}, {"text": "b", "n": 42}, {"text": "c"}])
    Path("plain.yaml").write_text(json.dumps(make_recipe(steps=["dedup_exact@1"])))
    artisan("curate", "plain.yaml", "mixed.jsonl")
    rows = json.loads(artisan("why", "n=42", "--json"))["rows"]
    assert [row["source"] for row in rows] == ["mixed.jsonl:1", "mixed.jsonl:2"]


def test_why_distinguishes_files_with_the_same_name(artisan):
    for directory in ("d1", "d2"):
        Path(directory).mkdir()
        write_jsonl(f"{directory}/part.jsonl", ROWS)
    artisan("curate", "clean.yaml", "d1", "d2")
    (row,) = json.loads(artisan("why", "d2/part.jsonl:4", "--json"))["rows"]
    assert (row["source"], row["events"][-1]["related"]) == ("d2/part.jsonl:4", "d1/part.jsonl:4")
    assert len(json.loads(artisan("why", "part.jsonl:4", "--json"))["rows"]) == 2


def test_diff_reports_that_a_filter_kept_different_rows(corpus, artisan):
    for min_ratio in (0.5, 0.0):
        Path("clean.yaml").write_text(json.dumps(make_recipe(min_ratio)))
        artisan("curate", "clean.yaml", corpus)
    printed = artisan("diff")
    assert "rows out 2 -> 3" in printed and "rows: 1 changed, 2 same" in printed


def test_why_finds_a_generated_row_and_its_parent(corpus, artisan, new_pipeline):
    composite = build_recipe(make_recipe(steps=["echo@1", "lower@1"]), operators=VALID_OPERATORS)
    added = RowTable.of(new_pipeline().run(composite, [corpus])).events().filter(kind="added")
    name = f"{added['row_key'][0]}#{added['occurrence'][0]}"
    (row,) = json.loads(artisan("why", name, "--json"))["rows"]
    assert row["events"][0]["kind"] == "added" and row["events"][0]["related"].startswith(
        "corpus.jsonl:"
    )


def get_asset_metadata(result):
    events = result.get_asset_materialization_events()
    return {e.asset_key.to_user_string(): e.materialization.metadata for e in events}


def test_a_collapsed_recipe_has_launchpad_config_and_shows_its_drops(corpus, delta_root):
    def curate_corpus(pipeline):
        pipeline.run(build_recipe(make_recipe()), [corpus])

    job = build_definitions(curate_corpus, delta_root=delta_root).resolve_job_def("curate_corpus")
    metadata = get_asset_metadata(job.execute_in_process())["curate_corpus/clean/rows"]
    assert [metadata[name].value for name in ("rows in", "rows dropped", "dagster/row_count")] == [
        6,
        4,
        2,
    ]
    assert [r.data["rows"] for r in metadata["drop reasons"].records] == [1, 2, 1]
    assert metadata["preview"].records[0].data["text"] == "The cat sat."

    def build_run_config(**patch):
        (op,) = job.graph.node_names()
        return {"ops": {op: {"config": {"params": {"length_band": patch}}}}}

    metadata = get_asset_metadata(job.execute_in_process(build_run_config(max_length=12)))[
        "curate_corpus/clean/rows"
    ]
    assert metadata["dagster/row_count"].value == 1
    with pytest.raises(dg.DagsterInvalidConfigError, match="min_lenght"):
        job.execute_in_process(build_run_config(min_lenght=1))


@pytest.mark.slow
def test_an_expanded_recipe_is_an_asset_job_that_shares_the_scripts_cache(
    corpus, delta_root, pipeline
):
    pipeline.run(build_recipe(make_recipe()), [corpus])
    job = build_asset_job(build_recipe(make_recipe()), {"rows": [corpus]}, delta_root=delta_root)
    assets = get_asset_metadata(job.execute_in_process())
    assert len(assets) == 10 and not any(metadata["executed"].value for metadata in assets.values())
    (metadata,) = (metadata for key, metadata in assets.items() if key.endswith("length_band/rows"))
    assert metadata["drop reasons"].records[0].data["reason"] == "length_out_of_band"
    assert {node.pool for node in job.graph.node_defs} == {None, "curation"}
    assert "operator=length_band" in metadata["operators screen"].value

    (op,) = (name for name in job.graph.node_names() if name.endswith("alnum_ratio"))
    assets = get_asset_metadata(
        job.execute_in_process({"ops": {op: {"config": {"params": {"min_ratio": 0.0}}}}})
    )
    assert [key for key, metadata in assets.items() if metadata["executed"].value] == list(assets)[
        -2:
    ]


def test_cancelling_stops_a_step_that_runs_on_threads(tmp_path, new_pipeline):
    path = write_jsonl(tmp_path / "long.jsonl", [{"text": str(index)} for index in range(20_000)])
    pipeline = new_pipeline(working_root=tmp_path / "work")
    future = pipeline.submit(IngestRows, [path], {"content_columns": ["text"], "shard_rows": 1})
    working_root = pipeline.config.working_root
    wait_until(lambda: any(working_root.glob("artisan-*/*/execute/0/1.parquet")) or future.done)
    assert not future.done
    pipeline.cancel()
    result = future.result()
    assert (result.status, result.failures) == ("cancelled", [])
