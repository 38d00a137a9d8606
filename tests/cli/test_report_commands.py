"""The commands that create a project, and that read and export a run."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import polars as pl
import pytest
from rocrate.rocrate import ROCrate
from sample_operations import Add, Lookup, Score, Split, Total, build_lower_bound, draft_item

from artisan_dagster import CompositeDefinition, DataArtifact, Filter, IngestData, gc, operation
from artisan_dagster.cli.main import main


@pytest.fixture
def run_artisan(delta_root, capsys):
    """Run a command and return its stdout, parsed if --json, or its stderr if `code` is nonzero."""

    def run(*arguments, code=0):
        capsys.readouterr()
        assert main(["--store", str(delta_root), *map(str, arguments)]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def run_screen(new_pipeline, ingest):
    def run(amount=1, fail_on=(), **items):
        with new_pipeline() as pipeline:
            params = {"amount": amount, "fail_on": fail_on}
            added = pipeline.run(Add, ingest(pipeline, **items), params).output("data")
            pipeline.run(Score, added)
            kept = pipeline.run(Filter, added, build_lower_bound(2), name="keep")
            pipeline.run(Total, kept.output("passthrough"))
        return pipeline

    return run


def test_runs_and_status_show_failures_with_their_logs(run_artisan, run_screen):
    first, second = (
        run.config.pipeline_run_id for run in (run_screen(), run_screen(fail_on=[1, 2]))
    )
    assert [(run["pipeline_run_id"], run["status"]) for run in run_artisan("runs", "--json")] == [
        (second, "failed"),
        (first, "succeeded"),
    ]
    assert first in run_artisan("runs") and first not in run_artisan("runs", "--limit", 1)
    text = run_artisan("status", "--limit", 1)
    assert "add: a: ValueError: cannot add to 1" in text
    assert "looking at a" in text and "and 1 more" in text
    assert run_artisan("status", "--json")["steps"][1]["failures"][1]["log"] == "looking at b\n"
    for name in (first, first[-8:], "test~1", "latest~1"):
        assert run_artisan("status", name, "--json")["pipeline_run_id"] == first
    assert "Did you mean 'test'" in run_artisan("status", "tset", code=2)
    assert "had 1 runs before" in run_artisan("status", "latest~2", code=2)


def test_lineage_reaches_files_params_and_code(run_artisan, run_screen, tmp_path):
    run_screen(amount=7)
    metric = run_screen()[2].artifacts("metrics")[1].artifact_id
    text = run_artisan("lineage", "b_score")
    assert text == run_artisan("lineage", metric[:8])
    assert [line.split("]  ")[1] for line in text.splitlines()[:4]] == [
        "step score",
        "step add",
        "step ingest",
        f"file {tmp_path / 'items' / 'b.csv'}",
    ]
    assert "amount = 1" in text and "sample_operations.Add" in text
    total = run_artisan("lineage", "total", "--limit", 1, "--json")
    root = total["artifacts"][total["roots"][0]]
    assert (len(root["next"]), root["omitted"]) == (1, 1)


def test_lineage_forward_stays_in_the_run(run_artisan, run_screen):
    run_screen(amount=7)
    run_screen()

    def list_descendants(name):
        return [
            (a["step"], a["name"])
            for a in run_artisan("lineage", name, "--forward", "--step", 0, "--json")[
                "artifacts"
            ].values()
        ]

    assert list_descendants("a") == [
        ("ingest", "a.csv"),
        ("add", "a.csv"),
        ("score", "a_score.json"),
    ]
    assert list_descendants("b.csv")[-1] == ("total", "total.csv")


def test_why_reports_criterion_and_value_or_failure(run_artisan, run_screen):
    run_screen(amount=7)
    run_screen(fail_on=[2])
    assert run_artisan("why", "a").splitlines()[1:] == [
        "a.csv was removed by step 3 'keep'",
        "  FAILED  v > 2: its value is 2.0 (from step 'score')",
    ]
    assert "b failed in step 1 'add': ValueError: cannot add to 2" in run_artisan("why", "b")
    (event,) = run_artisan("why", "c", "--json")["events"]
    assert (event["outcome"], event["checks"][0]["value"]) == ("kept", 4)
    assert "No filter evaluated 'total'" in run_artisan("why", "total")
    assert "Did you mean 'total'" in run_artisan("why", "totl", code=2)


class Screen(CompositeDefinition):
    name = "screen"
    InputRole: ClassVar = Add.InputRole
    OutputRole: ClassVar = Add.OutputRole
    inputs, outputs = Add.inputs, Add.outputs

    def compose(self, ctx):
        added = ctx.run(Add, inputs={"data": ctx.input("data")}, params={"amount": 0})
        parts = ctx.run(Split, inputs={"data": added.output("data")}).output("data")
        ctx.run(Score, inputs={"data": parts}, params={"fail_on": [10]})
        kept = ctx.run(Filter, inputs={"passthrough": parts}, params=build_lower_bound(20))
        ctx.output("data", kept.output("passthrough"))


def test_why_and_lineage_include_steps_of_a_collapsed_composite(
    run_artisan, pipeline, ingest, delta_root
):
    pipeline.run(Screen, ingest(pipeline, a=1, b=2))
    pipeline.finalize()
    events = run_artisan("why", "a", "--json")["events"]
    assert [
        (e["step"], e["name"], e["outcome"], [c["value"] for c in e["checks"]]) for e in events
    ] == [
        ("screen.score", "a_0", "failed", []),
        ("screen.filter", "a_0.csv", "removed", [None]),
        ("screen.filter", "a_1.csv", "removed", [11]),
    ]
    assert "its value is 20.0" in run_artisan("why", "b_0")
    steps = run_artisan("lineage", "b_1", "--json")["steps"]
    assert [step["step"] for step in steps] == ["ingest", "screen.add", "screen.split"]
    assert "b_1.csv" in run_artisan("graph", "--artifacts")
    gc(delta_root, apply=True)
    assert "a_1.csv was removed" in run_artisan("why", "a")


def test_diff_reports_changed_params_and_items(run_artisan, run_screen):
    run_screen(a=1, b=2, c=3)
    run_screen(a=1, b=5, d=3)
    steps = {step["step"]: step for step in run_artisan("diff", "--json")["steps"]}
    (output,) = steps["ingest"]["outputs"]
    assert [output[kind] for kind in ("added", "removed", "changed")] == [
        ["d.csv"],
        ["c.csv"],
        ["b.csv"],
    ]
    assert steps["score"]["outputs"][0]["values"] == {"b_score.json": {"v": [3, 6]}}
    run_screen(amount=2, a=1, b=5, d=3)
    text = run_artisan("diff", "latest~1", "latest")
    assert "ingest: same" in text and "params.amount 1 -> 2" in text and "+ a.csv" in text


@pytest.fixture
def run_days(new_pipeline, tmp_path, monkeypatch):
    """Return a function that runs on one `<day>/ctrl.csv` per day, and rescores the kept items."""
    monkeypatch.chdir(tmp_path)

    def run(amount=0, **values):
        for day, value in values.items():
            Path(day).mkdir(exist_ok=True)
            Path(day, "ctrl.csv").write_text(f"v\n{value}\n")
        with new_pipeline() as pipeline:
            data = pipeline.run(IngestData, inputs=list(values)).output("data")
            added = pipeline.run(Add, data, {"amount": amount}).output("data")
            pipeline.run(Score, added)
            kept = pipeline.run(Filter, added, build_lower_bound(50), name="keep")
            pipeline.run(Score, kept.output("passthrough"), name="again")

    return run


@pytest.mark.slow
def test_diff_pairs_same_name_items_by_source_path(run_artisan, run_days):
    def get_output_diffs():
        return {s["step"]: o for s in run_artisan("diff", "--json")["steps"] for o in s["outputs"]}

    one, two, zero = (f"ctrl_score.json (day{n}/ctrl.csv)" for n in (1, 2, 0))
    run_days(day1=1, day2=100)
    run_days(1, day0=7, day1=1, day2=100)
    score = get_output_diffs()["score"]
    assert score["values"] == {one: {"v": [1, 2]}, two: {"v": [100, 101]}}
    assert score["added"] == [zero]
    run_days(1, day0=7, day1=100, day2=1)
    assert get_output_diffs()["score"]["values"] == {one: {"v": [2, 101]}, two: {"v": [101, 2]}}
    run_days(1, day0=7, day1=3, day2=200)
    again = get_output_diffs()["again"]
    assert (again["removed"], again["added"], again["values"]) == ([one], [two], {})


@operation
def generate_same_name_items(start: int = 0) -> list[DataArtifact]:
    return [draft_item("twin", start + n) for n in range(2)]


def test_diff_does_not_pair_indistinguishable_items(run_artisan, new_pipeline):
    for start in (0, 5):
        with new_pipeline() as pipeline:
            pipeline.run(generate_same_name_items, params={"start": start})
    (output,) = run_artisan("diff", "--json")["steps"][0]["outputs"]
    assert not output["changed"] and len({*output["added"], *output["removed"]}) == 4


def test_why_and_lineage_disambiguate_same_name_items(run_artisan, run_days):
    run_days(day1=1, day2=100)
    text = run_artisan("why", "ctrl")
    assert "(day1/ctrl.csv) was removed" in text and "(day2/ctrl.csv) was kept" in text
    assert [e["outcome"] for e in run_artisan("why", "day2/ctrl.csv", "--json")["events"]] == [
        "kept"
    ]
    text = run_artisan("lineage", "./day1/ctrl.csv")
    assert "step add" in text and "day1" in text and "day2" not in text
    assert "has no artifact" in run_artisan("why", "y1/ctrl.csv", code=2)


def test_why_accepts_leading_dash_and_resolves_metric_to_ancestor(run_artisan, run_screen):
    run_screen(**{"-80C": 1, "b": 5})
    assert "-80C.csv was removed" in run_artisan("why", "--", "-80C")
    assert run_artisan("why", "b_score").splitlines()[1:3] == [
        "No filter evaluated 'b_score' itself, only its ancestors:",
        "b.csv was kept by step 3 'keep'",
    ]


def test_existing_file_is_overwritten_only_with_force(run_artisan, run_screen, tmp_path):
    run_screen()
    for *command, name in (("export", "metrics", "m.csv"), ("graph", "-o", "g.dot")):
        (path := tmp_path / name).write_text("original")
        assert "--force" in run_artisan(*command, path, code=2) and path.read_text() == "original"
        run_artisan(*command, path, "--force")
        assert "score" in path.read_text()


AVERAGING_SCRIPT = """
import polars as pl
from artisan_dagster import IngestData, operation

@operation
def mean(table: pl.DataFrame) -> dict:
    return {"mean": table.select(pl.col("signal").mean()).item()}

def average(pipeline):
    pipeline.run(mean, pipeline.run(IngestData, inputs=["data"]).output("data"))
"""


def test_warnings_and_long_errors_are_shown(run_artisan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("averaging.py").write_text(AVERAGING_SCRIPT)
    Path("data").mkdir()
    Path("data/fine.csv").write_text("minute,signal\n0,1\n")
    Path("data/weak.csv").write_text("minute,signal\n0,1\n1,2\nTotal,3\n")
    for _ in ("executed", "cached"):
        for text in (run_artisan("run", "averaging.py:average"), run_artisan("status")):
            assert "mean: 1 item had warnings" in text and "(data/weak.csv): TableWarning" in text
    assert "totals row" in run_artisan("why", "weak") and "totals row" not in run_artisan(
        "why", "fine"
    )

    Path("data/weak.csv").write_text("minute,Signal\n0,1\n")
    run_artisan("run", "averaging.py:average", code=1)
    text = run_artisan("status")
    assert "had warnings" not in text and "\\n" not in text
    assert "mean: weak: ColumnNotFoundError" in text and 'averaging.py", line 7, in mean' in text


def test_metrics_and_graph(run_artisan, run_screen, tmp_path):
    run_screen(**{f"n{n}": n for n in range(60)})
    assert len(run_artisan("metrics", "--json")) == 60
    assert run_artisan("metrics").endswith("and 10 more; --limit 0 shows all\n")
    top = run_artisan("metrics", "score", "--sort", "v", "--descending", "--limit", 1)
    assert top.splitlines()[1].split() == ["n59_score", "2", "60"]
    assert run_artisan("graph").startswith("digraph")
    assert len(run_artisan("graph", "--json")["nodes"]) == 11
    run_artisan("graph", "--focus", "n7", "-o", tmp_path / "n7.dot")
    assert "n7_score" in (tmp_path / "n7.dot").read_text()


UNSAFE_NAMES = [
    "a.csv",
    "A.csv",
    "a.csv",
    "a_2.csv",
    "../../up.csv",
    "/abs",
    "..",
    "x\\y\n",
    "é" * 300,
]


@operation
def generate_unsafe_names() -> list[DataArtifact]:
    return [
        DataArtifact(
            original_name=name.removesuffix(".csv"),
            extension=".csv" * name.endswith(".csv"),
            content=b"%d" % index,
        )
        for index, name in enumerate(UNSAFE_NAMES)
    ]


def test_exported_files_neither_collide_nor_escape(run_artisan, pipeline, tmp_path):
    pipeline.run(generate_unsafe_names)
    out = tmp_path / "deep" / "er" / "out"
    paths = list(map(Path, run_artisan("export", "files", out, "--step", 0, "--json")["files"]))
    assert [path.name for path in paths[:4]] == ["a.csv", "A_3.csv", "a_4.csv", "a_2.csv"]
    assert [path.read_text() for path in paths] == list(map(str, range(len(UNSAFE_NAMES))))
    assert sorted(p for p in (tmp_path / "deep").rglob("*") if p.is_file()) == sorted(paths)
    assert {path.parent for path in paths} == {out}
    assert "Not a directory" in run_artisan("export", "files", paths[0] / "in", "--step", 0, code=2)
    assert "not an empty" in run_artisan("export", "files", out, "--step", 0, code=2)


def test_export_of_evicted_content_leaves_no_output(run_artisan, run_screen, delta_root, tmp_path):
    run_screen(amount=7)
    run_screen()
    gc(delta_root, apply=True)
    error = run_artisan(
        "export", "files", tmp_path / "out", "--step", "add", "--run", "test~1", code=2
    )
    assert "recompute evicted" in error and not (tmp_path / "out").exists()


def test_exported_csv_escapes_spreadsheet_formulas(run_artisan, pipeline, ingest, tmp_path):
    values = {"=key": "=1+1", "at": "@x", "low": -0.123456789, "plain": "a=b"}
    pipeline.run(Lookup, ingest(pipeline, **{"-a": 1}), {"table": {"-a": values}})
    for name in ("m.csv", "m.parquet"):
        run_artisan("export", "metrics", tmp_path / name)
    with open(tmp_path / "m.csv", encoding="utf-8-sig") as file:
        assert [row[:-1] for row in csv.reader(file)] == [
            ["name", "step", "'\t=key", "at", "low", "plain"],
            ["'\t-a_score", "1", "'\t=1+1", "'\t@x", "-0.123456789", "a=b"],
        ]
    assert pl.read_parquet(tmp_path / "m.parquet").select(list(values)).to_dicts() == [values]
    assert "Valid choices: '.csv'" in run_artisan("export", "metrics", tmp_path / "m.xlsx", code=2)


def test_crate_contains_files_and_provenance(run_artisan, run_screen, tmp_path):
    run_screen(**{"a b#%": 5, "c": 1})
    run_artisan("export", "crate", tmp_path / "crate", "--license", "CC0-1.0")
    crate = ROCrate(tmp_path / "crate")
    add = next(action for action in crate.get_by_type("CreateAction") if action["name"] == "add")
    assert ("amount", "1") in [
        (parameter["name"], parameter.get("value")) for parameter in add["object"]
    ]
    output = add["result"][0]
    assert Path(output.source).read_bytes() == b"v\n6\n"
    assert Path(output["isBasedOn"][0].source).read_bytes() == b"v\n5\n"
    assert len(crate.get_by_type("File")) == 7 and crate.license == "CC0-1.0"


@pytest.mark.slow
def test_init_creates_a_project_that_runs_and_passes_its_tests(run_artisan, tmp_path):
    project = tmp_path / "my project"
    run_artisan("init", project)

    def run_python(*arguments):
        process = subprocess.run(
            [sys.executable, *arguments], cwd=project, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    assert "2 passed" in run_python("-m", "pytest", "-q")
    run_python(
        "-c", "from definitions import defs; defs.resolve_job_def('screen').execute_in_process()"
    )
    rerun = json.loads(
        run_python("-m", "artisan_dagster.cli", "run", "operators/screen.py:screen", "--json")
    )
    assert rerun["steps"][1]["cached"] == 3
    (project / "definitions.py").write_text("edited")
    assert "Nothing was written" in run_artisan("init", project, code=2)
    assert (project / "definitions.py").read_text() == "edited"
