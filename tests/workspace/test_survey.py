"""The survey benchmark runs, and validates its results."""

import subprocess
import sys

import pytest

from benchmarks.measurement import ROOT
from benchmarks.survey.__main__ import CASES, Case, format_cells, measure_cases
from benchmarks.survey.scenarios import Screen


@pytest.mark.slow
def test_command_prints_one_row_per_matching_case():
    command = [sys.executable, "-m", "benchmarks.survey", "script", "w*", "--scale", "0.01"]
    stdout = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert {line.split()[1] for line in stdout.splitlines()[2:]} == {"`script`", "`why`"}


@pytest.mark.slow
def test_result_that_differs_from_baseline_is_marked_incorrect(tmp_path, monkeypatch):
    run_baseline = Screen.run_baseline
    monkeypatch.setattr(Screen, "run_baseline", lambda scenario: run_baseline(scenario)[1:])
    case = Case("script", "", Screen, (10,))
    (measurement,) = measure_cases([case], 1, tmp_path)[case]
    assert format_cells(case, measurement, measurement)[-1].endswith("INCORRECT")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_case_is_correct_at_minimal_size(tmp_path):
    cases = [case._replace(sizes=(min(case.sizes[0], 10),)) for case in CASES]
    measurements = measure_cases(cases, 1, tmp_path)
    assert [case.name for case in cases if not measurements[case][0].correct] == []
