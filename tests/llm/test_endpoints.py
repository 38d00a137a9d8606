"""Parsing of endpoint settings. No error message may contain an API key."""

import traceback

import dagster as dg
import pytest

from artisan_dagster import Endpoint, InputError, ModelEndpoints
from artisan_dagster.llm.endpoints import read_endpoints

SECRET = "hf_Zr4Tn6Hc1Qx9Lm2Vb8"
VALID_SETTINGS = {"base_url": "http://127.0.0.1:8000/v1/", "model": "tiny"}


def test_the_default_file_is_read_and_api_key_file_is_relative_to_it(tmp_path, monkeypatch):
    file = tmp_path / "endpoints.yaml"
    file.write_text("judge: {base_url: 'http://127.0.0.1:8000/v1', model: tiny, api_key_file: key}")
    monkeypatch.setenv("ARTISAN_ENDPOINTS", str(file))
    assert read_endpoints() == {"judge": Endpoint(**VALID_SETTINGS, api_key_file=tmp_path / "key")}
    assert read_endpoints({}) == {}
    assert ModelEndpoints.from_argument(file).to_endpoints() == read_endpoints()


@pytest.mark.parametrize("read", [read_endpoints, ModelEndpoints.from_argument])
@pytest.mark.parametrize(
    ("endpoints", "message"),
    [
        ({"generaton": VALID_SETTINGS}, "Did you mean 'generation'"),
        ({"judge": VALID_SETTINGS | {"modle": "x"}}, "Did you mean 'model'"),
        ({"judge": {"model": "tiny"}}, "base_url: Field required"),
        ({"judge": VALID_SETTINGS | {"base_url": "localhost:8000"}}, "http or https URL"),
        ({"judge": VALID_SETTINGS | {"api_key": SECRET}}, "cannot contain api_key"),
        ({"judge": VALID_SETTINGS | {"api_key_env": SECRET}}, "name of a variable"),
        (
            {"judge": VALID_SETTINGS | {"base_url": f"http://me:{SECRET}@127.0.0.1/v1"}},
            "no user, password",
        ),
        ({"judge": VALID_SETTINGS | {"base_url": f"http://127.0.0.1/v1?key={SECRET}"}}, "or query"),
        ({"judge": VALID_SETTINGS | {"extra_body": {"model": "other"}}}, "relay_override_conflict"),
    ],
)
def test_a_validation_error_omits_the_value(read, endpoints, message):
    with pytest.raises(InputError, match=message) as raised:
        read(endpoints)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_read_endpoints_rejects_the_dagster_resource():
    with pytest.raises(InputError, match="a dict or a YAML file of one, not a ModelEndpoints"):
        read_endpoints(ModelEndpoints(judge=VALID_SETTINGS))


def test_a_yaml_error_omits_the_file_content(tmp_path):
    (tmp_path / "endpoints.yaml").write_text(f"judge:\n  api_key: [{SECRET}\n")
    with pytest.raises(InputError, match="not valid YAML, at line") as raised:
        read_endpoints(tmp_path / "endpoints.yaml")
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_api_key_env_rejects_a_dagster_env_var():
    with pytest.raises(InputError, match="name as plain text"):
        ModelEndpoints(judge=VALID_SETTINGS | {"api_key_env": dg.EnvVar("LLM_KEY")})


def test_the_resource_resolves_a_variable_and_takes_launchpad_config(monkeypatch):
    monkeypatch.setenv("LLM_URL", VALID_SETTINGS["base_url"])
    fields = {"base_url": dg.EnvVar("LLM_URL"), "model": "tiny", "extra_body": {"a": {"b": [1]}}}
    resolved = []

    @dg.asset
    def record_settings(endpoints: ModelEndpoints) -> None:
        resolved.append(endpoints.to_endpoints())

    resources = {"endpoints": ModelEndpoints(generation=fields)}
    dg.materialize([record_settings], resources=resources)
    changed = {"endpoints": {"config": {"generation": VALID_SETTINGS | {"model": "large"}}}}
    dg.materialize([record_settings], resources=resources, run_config={"resources": changed})
    assert resolved[0] == {"generation": Endpoint(**VALID_SETTINGS, extra_body={"a": {"b": [1]}})}
    assert resolved[1]["generation"].model == "large"
