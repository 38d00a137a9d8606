"""The row operators that wrap Data-Juicer. The engine computes values, and these emit the events."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.events import get_identities
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.api.threshold_filter import ThresholdFilter
from artisan_dagster.rows.operators.engines.catalogs import EngineOperator
from artisan_dagster.rows.operators.engines.processes import call_adapter
from artisan_dagster.rows.table.columns import IDENTITY, PREFIX, get_text_column, with_column


class _JuicerOperator(EngineOperator):
    def __init__(self, manifest: OperatorManifest, settings: Mapping[str, Any]) -> None:
        super().__init__(manifest, settings)
        self.reason_code = f"dj.{settings['name']}"

    def columns_for(self, params: Params) -> Sequence[str]:
        return [params["column"]]

    def check_params(self, params: Params) -> None:
        low, high = self.settings["band"] or ("", "")
        if low in params and high in params and params[low] > params[high]:
            raise _build_param_error(
                low, f"{params[low]} is above {high}, which is {params[high]}."
            )

    def _build_arguments(self, params: Params) -> dict[str, Any]:
        library_params = {name: value for name, value in params.items() if name != "column"}
        return {"name": self.settings["name"], "params": library_params | self.settings["fixed"]}

    def _call_action(
        self, action: str, batch: pa.Table, params: Params, ctx: RunContext, **extra_arguments: Any
    ) -> pa.ChunkedArray:
        """Call the adapter's `action` on the text column, and return one value per row."""
        texts = pa.Table.from_arrays([get_text_column(batch, params["column"])], ["text"])
        arguments = self._build_arguments(params) | extra_arguments
        response = call_adapter(
            self.engine, action, texts, arguments, check_cancel=ctx.check_cancel
        )
        return response.table.column(0)


class JuicerFilter(_JuicerOperator, ThresholdFilter):
    """Filters on the library's statistic, with inclusive bounds. Null text has no statistic."""

    def compute_statistics(
        self, batch: pa.Table, params: Params, ctx: RunContext
    ) -> Mapping[str, Any]:
        name = self.manifest.thresholds[0].statistic
        return {
            name: pl.Series(
                self._call_action("compute_statistic", batch, params, ctx, statistic=name)
            )
        }


class JuicerDeduplicator(_JuicerOperator):
    """Keeps the first row of each hash, as the library does. Null text is never a duplicate."""

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        parts, rows_read = [], 0
        for part in ctx.input_reader([params["column"]]):
            hashes = pl.Series("hash", self._call_action("compute_hashes", part, params, ctx))
            parts.append(get_identities(part).with_columns(hashes))
            ctx.progress(rows_read := rows_read + part.num_rows, ctx.input_reader.num_rows)
        if not parts:
            return OperatorResult(None)
        duplicates = (
            pl.concat(parts)
            .drop_nulls("hash")
            .with_columns(survivor=pl.struct(IDENTITY).first().over("hash"))
            .filter(~pl.col("hash").is_first_distinct())
        )
        dropped = ctx.drop(
            duplicates,
            self.reason_code,
            "An earlier row has the same text.",
            statistic_name="hash",
            statistic_text=duplicates["hash"],
            related=duplicates["survivor"].struct.unnest(),
        )
        return OperatorResult(None, [dropped])


class JuicerMapper(_JuicerOperator):
    """Edits one column. Null text stays null."""

    def check_params(self, params: Params) -> None:
        super().check_params(params)
        if params["column"].startswith(PREFIX):
            raise OperatorError("column_protected", f"{params['column']} is a system column.")

    def check_columns(self, params: Params, columns: Sequence[str] | None) -> None:
        """Validate `pattern` in the engine, whose `regex` package accepts more than `re`."""
        if "pattern" in params:
            sample = pl.DataFrame({"text": ["text"]}).to_arrow()
            try:
                call_adapter(
                    self.engine, "apply_mapper", sample, self._build_arguments(params), timeout=30
                )
            except OperatorError as error:
                if error.code != self.engine.failed_code:
                    raise
                raise _build_param_error("pattern", error.message) from None

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        new, column = self._call_action("apply_mapper", batch, params, ctx), params["column"]
        if new.null_count == len(new):
            return OperatorResult(None)
        old, changed = get_text_column(batch, column), pl.Series(new.is_valid())
        before, after = (pl.Series(texts).str.len_chars().cast(pl.Int64) for texts in (old, new))
        event = ctx.change(
            get_identities(batch).filter(changed),
            self.reason_code,
            f"Data-Juicer's {self.settings['name']} edited {column!r}.",
            statistic_name="text_len_change",
            statistic_value=(after - before).filter(changed),
        )
        return OperatorResult(with_column(batch, column, pc.coalesce(new, old)), [event])


def _build_param_error(param: str, message: str) -> OperatorError:
    errors = [{"pointer": f"/{param}", "message": message}]
    return OperatorError("params_invalid", f"{param}: {message}", {"errors": errors})
