"""Small operations for tutorials and tests. They require no external tools."""

from artisan_dagster.examples.generators import (
    DataGenerator,
    DataGeneratorWithMetrics,
    LargeFileGenerator,
    Wait,
)
from artisan_dagster.examples.metrics import MetricCalculator
from artisan_dagster.examples.scripted import DataTransformerScript
from artisan_dagster.examples.transformers import DataTransformer, DataTransformerConfig

__all__ = [
    "DataGenerator",
    "DataGeneratorWithMetrics",
    "DataTransformer",
    "DataTransformerConfig",
    "DataTransformerScript",
    "LargeFileGenerator",
    "MetricCalculator",
    "Wait",
]
