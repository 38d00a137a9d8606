"""Times each interface that reads a store.

A command's baseline is plain Python that computes the same result from the input files. A preview's
baseline reads the file, samples its lines and computes their lengths.
"""

import asyncio
import json
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters

from benchmarks.measurement import Meter
from benchmarks.operations import THRESHOLD, compute_scores, double_values
from benchmarks.previews import PARAMS, start_server
from benchmarks.survey.projects import (
    Project,
    Trial,
    get_executable,
    measure_startup_seconds,
    time_call,
)
from benchmarks.survey.scenarios import list_input_files, read_input_files

ITEM, SAMPLE_SIZE = "item_0000007", 300
INTERACTIVE_SCRIPT = f"""
from artisan_dagster import InteractiveFilter
interactive_filter = InteractiveFilter("store")
interactive_filter.load(step_numbers=[1])
interactive_filter.set_criteria([dict(metric="mean", operator="gt", value={THRESHOLD})])
print(len(interactive_filter.filtered_ids))
"""


def _time_command(
    command_line: str,
    extract_result: Callable[[Any], Any],
    run_baseline: Callable[[], Any],
    project: Project,
) -> Trial:
    meter, output = project.time_query(command_line)
    seconds, expected = time_call(run_baseline)
    return Trial(meter, extract_result(output), seconds + measure_startup_seconds(), expected)


def _compute_means() -> list[float]:
    return [compute_scores(double_values(table))["mean"] for table in read_input_files()]


def _count_files() -> int:
    return sum(1 for _ in read_input_files())


def _copy_files() -> int:
    Path("copies").mkdir()
    return len(
        [Path("copies", file.name).write_bytes(file.read_bytes()) for file in list_input_files()]
    )


time_status = partial(
    _time_command, "status", lambda run: run["steps"][1]["total"], lambda: len(list_input_files())
)
time_plan = partial(
    _time_command, "plan flow.py:survey", lambda steps: steps[2]["cached"], _count_files
)
time_metrics = partial(
    _time_command, "metrics", lambda rows: [row["mean"] for row in rows], _compute_means
)
time_verify = partial(
    _time_command, "verify", lambda report: report["rows"]["executions"] // 2, _count_files
)
# Every artifact is in use, so gc evicts none.
time_gc = partial(_time_command, "gc", lambda report: report["artifacts"], lambda: 0)
time_export = partial(
    _time_command,
    "export files out --step ingest",
    lambda output: len(output["files"]),
    _copy_files,
)
time_why = partial(
    _time_command,
    f"why {ITEM}",
    lambda output: output["events"][0]["checks"][0]["value"],
    lambda: compute_scores(double_values(Path(f"in/{ITEM}.csv").read_bytes()))["mean"],
)
time_lineage = partial(
    _time_command,
    f"lineage {ITEM}_metrics",
    lambda output: [node["path"] for node in output["artifacts"].values() if node["path"]],
    lambda: [str(Path(f"in/{ITEM}.csv").resolve())],
)


def time_runs(project: Project) -> Trial:
    meter, listed = project.time_query("runs --limit 0")
    return Trial(
        meter,
        sum(run["pipeline"] == "earlier" for run in listed),
        measure_startup_seconds(),
        project.scenario.size,
    )


def time_diff(project: Project) -> Trial:
    """Time `artisan diff` between the first run and a run with one input file removed."""
    assert project.first_run
    (removed_file := list_input_files()[0]).rename("aside")
    project.time_command(sys.executable, "script.py")
    Path("aside").rename(removed_file)
    meter, output = project.time_query("diff")
    project.time_command(sys.executable, "script.py")
    seconds, _ = time_call(_count_files)
    return Trial(
        meter,
        output["steps"][0]["outputs"][0]["removed"],
        seconds + measure_startup_seconds(),
        [removed_file.name],
    )


def time_interactive_filter(project: Project) -> Trial:
    assert project.first_run
    meter, stdout = project.time_command(sys.executable, "-c", INTERACTIVE_SCRIPT)
    seconds, kept = project.baseline
    return Trial(meter, int(stdout), seconds + measure_startup_seconds(), len(kept))


def time_http_request(project: Project) -> Trial:
    """Time the second request, since the first waits for the server's worker to start."""
    assert project.first_run
    with start_server(project.store, project.directory / "in") as client:
        client.post("/statistics", json=_build_request(0))
        with Meter() as meter:
            response = client.post("/statistics", json=_build_request(1)).json()
    return _build_preview_trial(meter, response)


def time_mcp_request(project: Project) -> Trial:
    async def call_tool_twice() -> Trial:
        arguments = ["mcp", f"--store={project.store}", f"--folder={project.directory / 'in'}"]
        server = StdioServerParameters(command=str(get_executable("artisan")), args=arguments)
        tool, operator = "dataworks_preview_threshold", {"name": "length_band", "version": "1"}
        async with Client(server) as client:
            await client.call_tool(tool, operator | _build_request(0))
            with Meter() as meter:
                response = await client.call_tool(tool, operator | _build_request(1))
        return _build_preview_trial(meter, response.structured_content)

    assert project.first_run
    return asyncio.run(call_tool_twice())


def _build_request(seed: int) -> dict[str, Any]:
    source = {"source_id": str(list_input_files()[0].resolve())}
    return {
        "input": source,
        "params": PARAMS,
        "sample_size": SAMPLE_SIZE,
        "seed": seed,
        "wait_seconds": 60,
    }


def _build_preview_trial(meter: Meter, response: dict[str, Any]) -> Trial:
    """Validate each sampled value against the file's rows, since the two samples differ."""

    def run_baseline() -> tuple[list[bytes], list[int]]:
        lines = list_input_files()[0].read_bytes().splitlines()
        sample = random.Random(1).sample(lines, min(SAMPLE_SIZE, len(lines)))
        return lines, [len(json.loads(line)["text"]) for line in sample]

    seconds, (lines, lengths) = time_call(run_baseline)
    known = {(text[:12], len(text)) for text in (json.loads(line)["text"] for line in lines)}
    values = response["thresholds"][0]["values"]
    correct_count = sum((value["excerpt"][:12], value["value"]) in known for value in values)
    return Trial(
        meter,
        (response["sample"]["total_rows"], correct_count),
        seconds,
        (len(lines), len(lengths)),
    )
