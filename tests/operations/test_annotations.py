"""Aliases, generics and deferred annotations, on operations, params and pipeline functions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import dagster as dg
import pytest
from pydantic import BaseModel, Field, SecretStr
from sample_operations import Measure, draft_item, get_counts, read_number, read_numbers

from artisan_dagster import (
    DataArtifact,
    DefinitionError,
    InputError,
    ResourceConfig,
    WorkDir,
    operation,
    run_operation,
)
from artisan_dagster.cli.target import load_function
from artisan_dagster.operations.params import get_param_fields
from artisan_dagster.orchestration import schema
from artisan_dagster.orchestration.recording import takes_partition

if TYPE_CHECKING:
    from decimal import Decimal

type Text = Path
type Maybe[T] = T | None
type Many[T = DataArtifact] = list[T]
type OutputDirectory = WorkDir
type Scores = Annotated[dict[str, int], "by name"]
type Both = tuple[Maybe[bytes], Scores]
type Count = Annotated[int, Field(ge=1)]
type Mode = Literal["fast", "slow"]
type Key = SecretStr
type Tree = list[Tree]
type Json = int | list[Json] | dict[str, Json]
type ByName = dict[str, Server]
type Missing = list[Decimal]
type Resources = ResourceConfig


class Late(Measure):
    name = "late"

    params: Settings
    resources: Resources = ResourceConfig()

    def measure_artifact(self, artifact):
        return {"port": self.params.servers["a"].port * self.params.count}


class Settings[T = float](BaseModel):
    count: Count = 1
    mode: Maybe[Mode] = None
    key: Key = SecretStr("top-secret")
    tree: Tree = []
    anything: Json = 1
    servers: ByName = {}
    rate: T = 1.0


class Server(BaseModel):
    port: Count = 1


def test_aliases_resolve_in_inputs_work_dirs_params_and_outputs():
    @operation
    def repeat_text(
        text: Text, out: OutputDirectory, other: Maybe[Text] = None, times: Count = 1
    ) -> Both:
        return text.read_bytes() * times, {"files": len([*out.iterdir()]), "alone": other is None}

    outputs = run_operation(repeat_text, {"text": ["ab"]}, {"times": 2})
    assert outputs["data"][0].content == b"abab"
    assert outputs["metrics"][0].values == {"files": 0, "alone": True}
    with pytest.raises(InputError, match="times: Input should be greater than or equal to 1"):
        run_operation(repeat_text, {"text": ["ab"]}, {"times": 0})


@pytest.mark.parametrize("hint", [Many, Many[DataArtifact], Maybe[Many]], ids=str)
def test_a_generic_list_alias_declares_an_aggregate(hint):
    @operation
    def join_parts(parts: hint) -> Many[bytes]:
        return [b"".join(part.content for part in parts)]

    assert [
        artifact.content for artifact in run_operation(join_parts, {"parts": ["a", "b"]})["data"]
    ] == [b"ab"]


def test_a_type_variable_resolves_to_its_bound(pipeline, ingest):
    @operation
    def add_typed[A: DataArtifact, N = int](data: A, amount: N) -> A:
        return draft_item(data.original_name, read_number(data) + amount)

    data = ingest(pipeline)
    assert read_numbers(pipeline.run(add_typed, data, {"amount": "10"})) == [11, 12, 13]
    assert get_counts(pipeline.run(add_typed, data, {"amount": 10})) == (0, 3, 0)


def test_a_named_tuple_may_be_generic_and_hold_aliases():
    class Result[T](NamedTuple):
        text: Maybe[bytes]
        sizes: dict[str, T]

    @operation
    def measure_size(text: Text) -> Result[int]:
        return Result(None, {"size": text.stat().st_size})

    assert run_operation(measure_size, {"text": ["ab"]})["sizes"][0].values == {"size": 2}


def test_an_annotation_that_is_needed_must_be_defined():
    def as_input(text: Decimal) -> dict: ...
    def in_alias(text: Path, steps: Missing = ()) -> dict: ...
    def as_output(text: Path) -> list[Decimal]: ...

    for function in (as_input, in_alias, as_output):
        with pytest.raises(
            DefinitionError, match=f"{function.__name__} .*'Decimal' is not defined"
        ):
            operation(function)


def test_an_annotation_that_is_not_needed_may_be_undefined(pipeline, ingest):
    @operation
    def measure_size(data: DataArtifact) -> dict[str, Decimal]:
        return {"v": read_number(data)}

    assert pipeline.run(measure_size, ingest(pipeline, a=4)).artifacts("metrics")[0].values == {
        "v": 4
    }


def test_a_params_model_may_be_defined_after_its_operation(pipeline, ingest):
    data = ingest(pipeline, a=1)
    result = pipeline.run(Late, data, {"count": 2, "servers": {"a": {"port": 4}}})
    assert result.artifacts("metrics")[0].values == {"port": 8}
    with pytest.raises(InputError, match=r"params\.servers\.a has no key 'prot'"):
        pipeline.run(Late, data, {"servers": {"a": {"prot": 4}}})


def test_the_launchpad_schema_resolves_aliases(monkeypatch):
    fields_by_name = get_param_fields(Late)
    shape = schema.build_shape(
        fields_by_name,
        {name: schema.get_field_default(field) for name, field in fields_by_name.items()},
    )
    fields = shape.fields
    assert (fields["count"].config_type.given_name, fields["count"].description) == (
        "Int",
        "(>= 1)",
    )
    assert fields["rate"].config_type.given_name == "Float"
    assert fields["mode"].config_type.inner_type.config_values == ["fast", "slow"]
    assert fields["anything"].description == "(int | list[Json] | dict[str, Json])"
    assert isinstance(fields["tree"].config_type, dg.Array)
    assert list(fields["servers"].config_type.inner_type.fields) == ["port"]
    assert list(fields["key"].config_type.fields) == ["env"]
    assert not fields["key"].default_provided
    monkeypatch.setenv("THE_KEY", "new")
    assert schema.from_config_value({"env": "THE_KEY"}, schema.UNSET, Key) == SecretStr("new")


def test_a_pipeline_function_may_use_names_for_type_checkers(tmp_path):
    (file := tmp_path / "typed_pipeline.py").write_text(
        "from typing import TYPE_CHECKING\n"
        "if TYPE_CHECKING:\n"
        "    from artisan_dagster import PipelineManager\n"
        "def build(pipeline: PipelineManager, partition: str = '') -> None: ...\n"
    )
    function, name = load_function(f"{file}:build")
    assert (name, takes_partition(function)) == ("build", True)
