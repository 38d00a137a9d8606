"""Small operations over items that each hold the header `v` and one number."""

import os
from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel

from artisan_dagster import (
    ArtifactResult,
    DataArtifact,
    ExecutionConfig,
    GroupByStrategy,
    InputSpec,
    MetricArtifact,
    OperationDefinition,
    OutputSpec,
)

FROM_DATA = {"inputs": ["data"]}


def read_number(artifact):
    return int(artifact.content.split()[1])


def draft_item(name, value, **options):
    return DataArtifact.draft(f"v\n{value}\n".encode(), f"{name}.csv", **options)


def read_numbers(result, role="data"):
    return [read_number(artifact) for artifact in result.artifacts(role)]


def get_names(result, role="data"):
    return [artifact.original_name for artifact in result.artifacts(role)]


def get_counts(result):
    """Return how many items were executed, cached and failed."""
    return result.executed_count, result.cached_count, result.failed_count


def build_lower_bound(value, metric="v", **more):
    """Return Filter's params for one lower bound."""
    return {"criteria": [{"metric": metric, "operator": "gt", "value": value, **more}]}


class OverItems(OperationDefinition):
    """Puts the drafts that `create_drafts` returns for a unit's items in the first output role."""

    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        data = "data"

    inputs = {"data": InputSpec(artifact_type="data")}
    outputs = {"data": OutputSpec(artifact_type="data", infer_lineage_from=FROM_DATA)}

    def create_drafts(self, items):
        raise NotImplementedError

    def preprocess(self, inputs):
        return inputs.input_artifacts

    def execute(self, inputs):
        return self.create_drafts(inputs.inputs["data"])

    def postprocess(self, inputs):
        return ArtifactResult(artifacts={next(iter(self.outputs)): inputs.memory_outputs})


class Add(OverItems):
    """Add `amount`. An item fails if its number is in `fail_on`, or `<markers>/<name>` exists."""

    name = "add"

    class Params(BaseModel):
        amount: int = 1
        suffix: str = ""
        fail_on: list[int] = []
        markers: str = ""

    params: Params = Params()

    def create_drafts(self, items):
        params = self.params
        for artifact in items:
            marked = params.markers and Path(params.markers, artifact.original_name).exists()
            if marked or read_number(artifact) in params.fail_on:
                print(f"looking at {artifact.original_name}")
                raise ValueError(f"cannot add to {read_number(artifact)}")
        return [
            draft_item(i.original_name + params.suffix, read_number(i) + params.amount, parents=[i])
            for i in items
        ]


class AddIndependently(Add):
    name = "add_independently"
    independent_items = True


class Split(OverItems):
    """Return `<name>_0`, `<name>_1` and so on, holding ten times the number plus the part's."""

    name = "split"
    parts: int = 2

    def create_drafts(self, items):
        return [
            draft_item(f"{i.original_name}_{part}", read_number(i) * 10 + part, parents=[i])
            for i in items
            for part in range(self.parts)
        ]


class Total(OverItems):
    name = "total"
    execution: ExecutionConfig = ExecutionConfig(artifacts_per_unit="all")

    def create_drafts(self, items):
        return [draft_item("total", sum(map(read_number, items)))]


class Measure(OverItems):
    """Creates a metric `<name>_score` for each item, with the values that `measure_artifact` returns."""

    class OutputRole(StrEnum):
        metrics = "metrics"

    outputs = {"metrics": OutputSpec(artifact_type="metric", infer_lineage_from=FROM_DATA)}

    def measure_artifact(self, artifact):
        raise NotImplementedError

    def create_drafts(self, items):
        return [
            MetricArtifact.draft(self.measure_artifact(i), f"{i.original_name}_score", parents=[i])
            for i in items
        ]


class Score(Measure):
    name = "score"
    key: str = "v"
    factor: int = 1
    fail_on: list[int] = []

    def measure_artifact(self, artifact):
        if read_number(artifact) in self.fail_on:
            raise ValueError(f"cannot score {read_number(artifact)}")
        return {self.key: read_number(artifact) * self.factor}


class Lookup(Measure):
    """Creates a metric for each item, with the values listed under its name."""

    name = "lookup"
    table: dict

    def measure_artifact(self, artifact):
        return self.table[artifact.original_name]


class NoteProcess(OverItems):
    """Append the worker's process id to each item."""

    name = "note_process"

    def create_drafts(self, items):
        return [DataArtifact.draft(i.content + b"%d\n" % os.getpid(), i.filename) for i in items]


class Pair(OverItems):
    """Return `<left>+<right>`, holding 100 times the left number plus the right one."""

    name = "pair"

    class InputRole(StrEnum):
        left = "left"
        right = "right"

    inputs = {"left": InputSpec(artifact_type="data"), "right": InputSpec(artifact_type="data")}
    outputs = {
        "data": OutputSpec(artifact_type="data", infer_lineage_from={"inputs": ["left", "right"]})
    }

    def preprocess(self, inputs):
        return {"data": [(group["left"], group["right"]) for group in inputs.grouped()]}

    def create_drafts(self, items):
        return [
            draft_item(
                f"{a.original_name}+{b.original_name}", read_number(a) * 100 + read_number(b)
            )
            for a, b in items
        ]


class Zip(Pair):
    name = "zip"
    group_by = GroupByStrategy.ZIP


class Cross(Pair):
    name = "cross"
    group_by = GroupByStrategy.CROSS_PRODUCT


class Join(Pair):
    name = "join"
    group_by = GroupByStrategy.LINEAGE
