"""A Filter criterion, and its evaluation on metric values."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import polars as pl
from pydantic import BaseModel, ConfigDict, Field, StrictBool, field_validator, model_validator

from artisan_dagster.core.errors import InputError

_SYMBOLS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_MAX_EXACT_FLOAT_INTEGER = 2**53


class Criterion(BaseModel):
    """One comparison on one metric. A missing or NaN value fails it, even for `ne`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    metric: str = Field(description="The metric's key. Nested keys are joined by dots.")
    operator: Literal["gt", "ge", "lt", "le", "eq", "ne"]
    value: StrictBool | int | float | str
    step: str | None = Field(default=None, description="The name of the metric's step.")
    step_number: int | None = Field(default=None, description="The number of that step.")
    aggregate: Literal["any", "all", "min", "max", "mean"] | None = Field(
        default=None, description="How to combine an artifact's values if it has several."
    )

    @field_validator("value", mode="before")
    @classmethod
    def _unwrap_numpy_scalar(cls, value: Any) -> Any:
        return value.item() if hasattr(value, "item") else value  # A NumPy scalar.

    @model_validator(mode="after")
    def _check_comparable(self) -> Criterion:
        if self.value != self.value:
            raise ValueError("nothing compares with NaN. A NaN value fails every criterion")
        if self.aggregate in ("min", "max", "mean") and self.column != "number":
            raise ValueError(f"aggregate={self.aggregate!r} needs a number to compare with")
        return self

    @property
    def column(self) -> str:
        """The column of the `metrics` table that stores values of the type of `value`."""
        return (
            "boolean"
            if isinstance(self.value, bool)
            else "text"
            if isinstance(self.value, str)
            else "number"
        )

    @property
    def label(self) -> str:
        metric = f"{self.aggregate}({self.metric})" if self.aggregate else self.metric
        return f"{metric} {_SYMBOLS[self.operator]} {self.value!r}"

    def _build_comparison(self, value: pl.Expr) -> pl.Expr:
        compare: Callable[[pl.Expr, Any], pl.Expr] = getattr(operator, self.operator)
        target = self.value
        if (
            type(target) is int
            and _MAX_EXACT_FLOAT_INTEGER <= abs(target) < 2**127
            and self.aggregate in (None, "any", "all")
        ):
            # float64 cannot represent these integers exactly.
            exact = pl.col("text").cast(pl.Int128, strict=False)
            tested = pl.coalesce(
                compare(exact, pl.lit(target, pl.Int128)), compare(value, float(target))
            )
            return pl.when(value.is_not_null()).then(tested).fill_null(False)
        return compare(
            value, pl.lit(float(target) if self.column == "number" else target)
        ).fill_null(False)

    def evaluate_values(self, values: pl.DataFrame) -> pl.DataFrame:
        """Return `artifact_id`, `value` and `passed` for each artifact in `values`.

        `values` has a row for each value of this metric: `artifact_id`, `number`, `text`, `boolean`.
        """
        value = pl.col(self.column)
        if self.column == "number":
            value = value.fill_nan(None)
        elif self.column == "text":
            value = pl.when(pl.col("number").is_null()).then(value)
        values = values.with_columns(value=value)
        value = pl.col("value")
        if self.aggregate is None:
            return values.select("artifact_id", "value", passed=self._build_comparison(value))
        if self.aggregate in ("any", "all"):
            tested = values.with_columns(passed=self._build_comparison(value)).group_by(
                "artifact_id"
            )
            passed = getattr(pl.col("passed"), self.aggregate)()
            deciding_value = value.filter(pl.col("passed") == passed).first()
            return tested.agg(deciding_value, passed)
        aggregated = pl.when(value.null_count() == 0).then(getattr(value, self.aggregate)())
        return (
            values.group_by("artifact_id")
            .agg(value=aggregated)
            .with_columns(passed=self._build_comparison(value))
        )

    def check_value_type(self, counts: dict[str, Any]) -> None:
        """Raise InputError if the metric has no value of the type of `value`, as for "0.5" and 0.5."""
        present_types = [kind for kind in ("number", "text", "boolean") if counts[kind]]
        if present_types and self.column not in present_types:
            raise InputError(
                f"The metric {self.metric!r} has {present_types[0]} values, but its criterion compares "
                f"them with {self.value!r}, which is {self.column}."
            )
