"""A user-style project directory with one scenario's inputs, code and stores."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from benchmarks.measurement import ROOT, Meter, time_command
from benchmarks.survey.scenarios import Scenario

SOURCE_TEMPLATES = {
    "flow.py": """
from {module} import {scenario}

def survey(pipeline):
    {scenario}({size}).add_steps(pipeline)
""",
    "script.py": """
import os
from artisan_dagster import PipelineManager
from flow import survey

if __name__ == "__main__":
    with PipelineManager.create("survey", os.environ["ARTISAN_STORE"]) as pipeline:
        survey(pipeline)
""",
    "definitions.py": """
import os
import dagster as dg
from artisan_dagster import build_definitions
from flow import survey

executor = getattr(dg, os.environ.get("EXECUTOR", "in_process_executor"))
defs = build_definitions(survey, delta_root=os.environ["ARTISAN_STORE"], executor_def=executor)
""",
}


@dataclass(frozen=True)
class Trial:
    """The measurements and result of one case, and the time and result of its baseline."""

    meter: Meter
    actual: Any
    baseline_seconds: float
    expected: Any


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


@cache
def measure_startup_seconds() -> float:
    """Return the interpreter's startup time, which is added to the baseline of a complete process."""
    return min(
        time_command([sys.executable, "-c", "import json, pathlib"])[0].seconds for _ in range(5)
    )


def get_executable(name: str) -> Path:
    return Path(sys.executable).with_name(name)


class Project:
    """Call its methods with `directory` as the working directory. `first_run` writes to `store`."""

    def __init__(self, scenario: Scenario, directory: Path) -> None:
        self.scenario, self.directory, self.store = scenario, directory, directory / "store"
        names = {
            "module": type(scenario).__module__,
            "scenario": type(scenario).__name__,
            "size": scenario.size,
        }
        with chdir(directory):
            for name, code in SOURCE_TEMPLATES.items():
                Path(name).write_text(code.format(**names))
            Path("in").mkdir()
            scenario.write_inputs()

    def prepare_environment(self, store: str = "store") -> dict[str, str]:
        (home := self.directory / f"{store}-dagster").mkdir(exist_ok=True)
        (home / "dagster.yaml").write_text((ROOT / "dagster.yaml").read_text())
        paths = {"PYTHONPATH": ROOT, "DAGSTER_HOME": home, "ARTISAN_STORE": self.directory / store}
        return os.environ | {name: str(path) for name, path in paths.items()}

    def time_command(
        self, *command: Any, store: str = "store", **variables: str
    ) -> tuple[Meter, str]:
        return time_command(
            command, cwd=self.directory, env=self.prepare_environment(store) | variables
        )

    def time_pipeline(self, *command: Any, store: str = "store", **variables: str) -> Trial:
        """Time a command that runs the pipeline."""
        return self.build_trial(self.time_command(*command, store=store, **variables)[0], store)

    def build_trial(self, meter: Meter, store: str) -> Trial:
        seconds, expected = self.baseline
        return Trial(
            meter,
            self.scenario.read_result(self.directory / store),
            seconds + measure_startup_seconds(),
            expected,
        )

    def time_query(self, command_line: str) -> tuple[Meter, Any]:
        """Time an `artisan` command on the store of the first run."""
        assert self.first_run
        meter, stdout = self.time_command(
            get_executable("artisan"), *command_line.split(), "--json"
        )
        return meter, json.loads(stdout)

    @cached_property
    def baseline(self) -> tuple[float, list[Any]]:
        return time_call(self.scenario.run_baseline)

    @cached_property
    def first_run(self) -> Trial:
        return self.time_pipeline(sys.executable, "script.py")
