"""An example creator that scores datasets."""

import statistics
from enum import StrEnum

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.builtin import MetricArtifact
from artisan_dagster.examples.csv_tables import parse_csv
from artisan_dagster.examples.per_dataset import PerDataset
from artisan_dagster.operations.specs import OutputSpec


class MetricCalculator(PerDataset):
    """Compute statistics of the column `score`, as a metric `<name>_metrics`.

    Its keys are `distribution.min`, `.max`, `.median` and `.range`, `summary.cv` and `.row_count`.
    """

    name = "metric_calculator"
    description = "Describe the distribution of the score column."

    class OutputRole(StrEnum):
        metrics = "metrics"

    outputs = {
        "metrics": OutputSpec(artifact_type="metric", infer_lineage_from={"inputs": ["dataset"]})
    }

    def derive(self, dataset: Artifact) -> list[Artifact]:
        rows = parse_csv(dataset.read_content())
        if not rows or "score" not in rows[0]:
            raise ValueError(f"{dataset.filename} has no values in a column named 'score'.")
        scores = [float(row["score"]) for row in rows]
        low, high, mean = min(scores), max(scores), statistics.fmean(scores)
        standard_deviation = statistics.stdev(scores) if len(scores) > 1 else 0.0
        values = {
            "distribution": {
                "min": low,
                "max": high,
                "median": statistics.median(scores),
                "range": high - low,
            },
            "summary": {"cv": standard_deviation / mean if mean else 0.0, "row_count": len(scores)},
        }
        return [
            MetricArtifact.draft(values, f"{dataset.original_name}_metrics.json", parents=[dataset])
        ]
