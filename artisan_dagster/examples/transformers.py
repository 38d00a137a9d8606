"""Example creators that derive datasets and configs from datasets."""

import random
from enum import StrEnum
from itertools import product
from typing import Any

from pydantic import BaseModel, Field

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.builtin import REFERENCE_KEY, DataArtifact, ExecutionConfigArtifact
from artisan_dagster.examples.csv_tables import format_csv, parse_csv
from artisan_dagster.examples.per_dataset import PerDataset
from artisan_dagster.operations.specs import OutputSpec

_FROM_DATASET = {"inputs": ["dataset"]}


class DataTransformer(PerDataset):
    """Scale x, y, z and score, add noise, and output `<name>_<variant>[_<output_prefix>].csv`."""

    name = "data_transformer"
    description = "Scale numeric columns and add noise."

    class OutputRole(StrEnum):
        dataset = "dataset"

    outputs = {"dataset": OutputSpec(artifact_type="data", infer_lineage_from=_FROM_DATASET)}

    class Params(BaseModel):
        scale_factor: float = Field(default=1.5, description="The multiplier for each value.")
        noise_amplitude: float = Field(default=0.1, ge=0, description="The maximum absolute noise.")
        variants: int = Field(default=1, ge=1, description="Outputs for each dataset.")
        seed: int | None = Field(
            default=None, description="The random seed, reset for each dataset."
        )
        output_prefix: str = Field(default="", description="Appended to each output's name.")

    params: Params = Params()

    def derive(self, dataset: Artifact) -> list[Artifact]:
        params, rng, rows = (
            self.params,
            random.Random(self.params.seed),
            parse_csv(dataset.read_content()),
        )

        def transform_cell(column: str, cell: str) -> Any:
            if column not in ("x", "y", "z", "score"):
                return cell
            noise = rng.uniform(-params.noise_amplitude, params.noise_amplitude)
            return round(float(cell) * params.scale_factor + noise, 4)

        drafts: list[Artifact] = []
        for variant in range(params.variants):
            table = [
                {column: transform_cell(column, cell) for column, cell in row.items()}
                for row in rows
            ]
            name = "_".join(
                filter(None, [dataset.original_name, str(variant), params.output_prefix])
            )
            content = format_csv(table, list(rows[0])) if rows else dataset.read_content()
            drafts.append(DataArtifact.draft(content, f"{name}.csv", parents=[dataset]))
        return drafts


class DataTransformerConfig(PerDataset):
    """Output a config `<name>_config_<i>` for each dataset and each pair of scale and noise."""

    name = "data_transformer_config"
    description = "Create a config for each dataset and each combination of settings."

    class OutputRole(StrEnum):
        config = "config"

    outputs = {"config": OutputSpec(artifact_type="config", infer_lineage_from=_FROM_DATASET)}

    class Params(BaseModel):
        scale_factors: list[float] = Field(
            default=[1.0], min_length=1, description="The scales to try."
        )
        noise_amplitudes: list[float] = Field(
            default=[0.0], min_length=1, description="The noise levels to try."
        )
        seed: int | None = Field(default=None, description="The random seed to put in each config.")

    params: Params = Params()

    def derive(self, dataset: Artifact) -> list[Artifact]:
        return [
            ExecutionConfigArtifact.draft(
                {
                    "input": {REFERENCE_KEY: dataset.artifact_id},
                    "scale_factor": scale,
                    "noise_amplitude": noise,
                    "seed": self.params.seed,
                },
                f"{dataset.original_name}_config_{index}.json",
                parents=[dataset],
            )
            for index, (scale, noise) in enumerate(
                product(self.params.scale_factors, self.params.noise_amplitudes)
            )
        ]
