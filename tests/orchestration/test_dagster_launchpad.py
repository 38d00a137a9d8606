"""Launch config: accepted overrides and rejected values."""

import json
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import dagster as dg
import pytest
from dagster_samples import (
    AddRepeatedly,
    build_job,
    build_run_config,
    build_screen_job,
    build_single_step_pipeline,
    get_failure,
    get_metadata,
)
from pydantic import BaseModel, Field, SecretStr
from sample_operations import Measure, OverItems, get_counts, read_number

from artisan_dagster import OutputSpec


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Server(BaseModel):
    host: str = "here"
    port: int = Field(default=1, ge=1)
    token: SecretStr = SecretStr("nested-secret")


class Tree(BaseModel):
    children: list[Tree] = []


class Echo(Measure):
    name = "echo"

    class Params(BaseModel):
        rate: float = Field(default=2.0, gt=0, description="How fast.")
        limit: float = float("inf")
        colour: Colour = Colour.RED
        level: Literal[1, 2] = 1
        either: int | str = 3
        pair: tuple[int, str] = (1, "a")
        labels: set[str] = {"x"}
        day: date | None = None
        directory: Path = Path("nowhere")
        weights: dict[str, Any] = {"z": 1.0, "a": 2.0}
        by_number: dict[int, float] = {2: 1.0}
        server: Server = Server(host="there")
        mirrors: list[Server] = [Server()]
        tree: Tree = Tree()
        password: SecretStr = SecretStr("top-secret")
        convert: Any = len
        aliased: int = Field(default=0, alias="Aliased")

    params: Params = Params()

    def measure_artifact(self, artifact):
        values = {name: repr(value) for name, value in self.params}
        secrets = (self.params.password, self.params.server.token)
        return values | {"secrets": sum(len(secret.get_secret_value()) for secret in secrets)}


@pytest.fixture
def job(tmp_path, items):
    return build_job(build_single_step_pipeline(Echo, tmp_path, params={"Aliased": 1}), tmp_path)


def get_metrics_output(result):
    return result.asset_value(["p", "step", "metrics"])


def build_browser_config(job):
    """Return the default config as a browser submits it: keys sorted, and 2.0 as 2."""
    ops = dg.validate_run_config(job)["ops"]
    text = json.dumps({name: {"config": op["config"]} for name, op in ops.items()}, sort_keys=True)
    return {"ops": json.loads(text, parse_float=lambda n: int(float(n)))}


@pytest.mark.slow
def test_unchanged_defaults_hit_a_scripts_cache(job, tmp_path, pipeline):
    build_single_step_pipeline(Echo, tmp_path, params={"Aliased": 1})(pipeline)
    sent = build_browser_config(job)
    assert sent["ops"]["p__step"]["config"]["params"]["weights"] == {"a": 2, "z": 1}
    assert get_counts(get_metrics_output(job.execute_in_process(sent)).result) == (0, 3, 0)


def test_every_kind_of_param_can_be_changed(job):
    params = {
        "rate": 3,
        "colour": "blue",
        "level": 2,
        "either": "x",
        "pair": [2, "b"],
        "labels": ["y"],
        "day": "2026-01-02",
        "weights": {"a": 5.5, "new": 1, "z": 1},
        "by_number": {"2": 1, "3": 2},
        "server": {"port": 2},
        "tree": {"children": [{}]},
        "aliased": 2,
    }
    seen = (
        get_metrics_output(job.execute_in_process(build_run_config(step={"params": params})))
        .artifacts[0]
        .values
    )
    assert {name: seen[name] for name in params} == {
        "rate": "3.0",
        "colour": "<Colour.BLUE: 'blue'>",
        "level": "2",
        "either": "'x'",
        "pair": "(2, 'b')",
        "labels": "{'y'}",
        "day": "datetime.date(2026, 1, 2)",
        "weights": "{'z': 1.0, 'a': 5.5, 'new': 1}",
        "by_number": "{2: 1.0, 3: 2.0}",
        "server": repr(Server(host="there", port=2)),
        "tree": "Tree(children=[Tree(children=[])])",
        "aliased": "2",
    }
    assert (seen["limit"], seen["secrets"]) == ("inf", len("top-secret" + "nested-secret"))


def test_a_strict_model_takes_a_date(tmp_path, items):
    class Strict(Measure):
        name = "strict"
        model_config = {"strict": True}
        day: date = date(2026, 1, 1)

        def measure_artifact(self, artifact):
            return {"month": self.day.month}

    job = build_job(build_single_step_pipeline(Strict, tmp_path), tmp_path)
    result = job.execute_in_process(build_run_config(step={"params": {"day": "2026-05-01"}}))
    assert get_metrics_output(result).artifacts[0].values == {"month": 5}


@pytest.mark.slow
def test_secrets_come_from_the_environment_and_reach_no_event(job, monkeypatch):
    monkeypatch.setenv("ECHO_PASSWORD", "other-secret!")
    result = job.execute_in_process(
        build_run_config(step={"params": {"password": {"env": "ECHO_PASSWORD"}}})
    )
    assert get_metrics_output(result).artifacts[0].values["secrets"] == len(
        "other-secret!" + "nested-secret"
    )
    assert "-secret" not in repr([result.all_events, dg.validate_run_config(job)])


def test_a_param_shows_its_type_default_and_description(job):
    (op,) = (op for op in job.all_node_defs if op.name == "p__step")
    rate = op.config_schema.config_type.fields["params"].config_type.fields["rate"]
    assert (rate.config_type.given_name, rate.default_value) == ("Float", 2.0)
    assert rate.description == "How fast. (> 0)"


@pytest.mark.parametrize(
    ("step_config", "expected_text"),
    [
        ({"params": {"rate": -1}}, "params.rate"),
        ({"params": {"server": {"port": 0}}}, "params.server.port"),
        ({"params": {"password": {"env": "NO_SUCH_PASSWORD"}}}, "NO_SUCH_PASSWORD"),
        ({"execution": {"max_workers": 0}}, "execution.max_workers"),
    ],
)
def test_an_invalid_value_stops_the_first_step(job, step_config, expected_text, read_table):
    step, error = get_failure(
        job.execute_in_process(build_run_config(step=step_config), raise_on_error=False)
    )
    assert step == "p__ingest" and expected_text in error
    assert read_table("steps").is_empty()


@pytest.mark.parametrize("params", [{"rate": "fast"}, {"colour": "green"}, {"rat": 1}])
def test_dagster_rejects_a_wrong_type_or_name(job, params):
    with pytest.raises(dg.DagsterInvalidConfigError, match=next(iter(params))):
        job.execute_in_process(build_run_config(step={"params": params}))


@pytest.mark.slow
def test_paths_skip_cache_and_execution_can_be_set(tmp_path, items):
    job = build_screen_job(tmp_path)
    job.execute_in_process()
    result = job.execute_in_process(
        build_run_config(
            ingest={"inputs": {"file": [str(items / "[ab].csv")]}},
            add={"skip_cache": True},
            score={"execution": {"artifacts_per_unit": 2}},
        )
    )
    assert (get_metadata(result, "add")["executed"], get_metadata(result, "add")["cached"]) == (
        2,
        0,
    )
    assert (
        get_metadata(result, "score")["why it ran"]
        == "artifacts_per_unit 1 -> 2; 1 removed input ('c')"
    )


def test_a_collapsed_composite_may_change_its_inner_wiring(tmp_path, items):
    job = build_job(build_single_step_pipeline(AddRepeatedly, tmp_path), tmp_path)
    result = job.execute_in_process(build_run_config(step={"params": {"times": 3}}))
    assert list(map(read_number, result.asset_value(["p", "step", "data"]).artifacts)) == [4, 5, 6]


def test_a_launch_that_would_change_the_wiring_is_rejected(tmp_path, items):
    class Named(OverItems):
        name = "named"
        role: str = "data"

        def get_output_specs(self):
            return {self.role: OutputSpec(infer_lineage_from={"inputs": ["data"]})}

    job = build_job(build_single_step_pipeline(Named, tmp_path), tmp_path)
    result = job.execute_in_process(
        build_run_config(step={"params": {"role": "x"}}), raise_on_error=False
    )
    assert "would change the wiring at step 'step'" in get_failure(result)[1]
