"""`dd_expression` and `dd_llm_text`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.row_operator import OperatorResult, Params
from artisan_dagster.rows.api.run_context import RunContext
from artisan_dagster.rows.operators.engines.catalogs import EngineOperator
from artisan_dagster.rows.operators.engines.processes import call_adapter
from artisan_dagster.rows.table.columns import PREFIX, require_new_column

if TYPE_CHECKING:
    from artisan_dagster.rows.operators.designer.templates import Template

VALIDATION_TIMEOUT_SECONDS = 45

_EMPTY, _NOT_GENERATED = "dd.empty_render", "dd.not_generated"
_REASON_MESSAGES = {
    _EMPTY: "The template gave no text for this row.",
    "dd.render_error": "The template failed on this row.",
    "dd.type_cast_error": "The template's text is not of the type that dtype names.",
    _NOT_GENERATED: "The model gave no text for this row.",
}


class _ColumnOperator(EngineOperator):
    """Adds one column, and drops the rows that get no value for it.

    `compute_results` returns one row per input row: its `value`, or else a reason `code` with the
    event's `statistic` name and `detail` text.
    """

    template_params: tuple[str, ...]

    def compute_results(self, batch: pa.Table, params: Params, ctx: RunContext) -> pl.DataFrame:
        raise NotImplementedError

    def parse_templates(self, params: Params) -> dict[str, Template]:
        # Imported lazily, because it imports Jinja.
        from artisan_dagster.rows.operators.designer.templates import Template

        return {
            name: Template(name, params[name]) for name in self.template_params if name in params
        }

    def check_params(self, params: Params) -> None:
        require_new_column((), params["output_column"])
        templates = self.parse_templates(params)
        if not (primary := templates[self.template_params[0]]).source.strip():
            primary.raise_violation("not_empty", "it is empty, so every row would be dropped.")
        for template in templates.values():
            template.check_rules(self.settings)

    def columns_for(self, params: Params) -> Sequence[str]:
        return [
            name
            for template in self.parse_templates(params).values()
            for name in template.get_column_names()
        ]

    def check_columns(self, params: Params, columns: Sequence[str] | None) -> None:
        require_new_column(columns or (), params["output_column"])
        for template in self.parse_templates(params).values():
            if columns is not None:
                template.check_references(columns)
            names = [
                name for name in template.get_variable_names() if columns is None or name in columns
            ]
            arguments = {"template": template.source, "columns": names}
            response = call_adapter(
                self.engine, "check_template", None, arguments, timeout=VALIDATION_TIMEOUT_SECONDS
            )
            if response.value:
                template.raise_violation("sandbox", response.value)

    def run(self, batch: pa.Table, params: Params, ctx: RunContext) -> OperatorResult:
        require_new_column(batch.column_names, params["output_column"])
        results = self.compute_results(batch, params, ctx)
        has_value = results["code"].is_null()
        failures = results.filter(~has_value)
        dropped = ctx.drop(
            batch.filter((~has_value).to_arrow()),
            failures["code"],
            failures["code"].replace(_REASON_MESSAGES),
            statistic_name=failures["statistic"],
            statistic_text=failures["detail"],
        )
        output = batch.append_column(params["output_column"], results["value"].to_arrow())
        return OperatorResult(output.filter(has_value.to_arrow()), [dropped])

    def render_template(
        self, param: str, batch: pa.Table, params: Params, ctx: RunContext
    ) -> pl.DataFrame:
        """Render the template in `param`, passing only the columns that it references."""
        template = self.parse_templates(params)[param]
        referenced = batch.select(
            [name for name in template.get_variable_names() if name in batch.column_names]
        )
        arguments = {
            "template": template.source,
            "salt": f"{params['output_column']} {param}",
            "dtype": params.get("dtype", "str"),
        }
        table = referenced.append_column(f"{PREFIX}draw", pa.array(ctx.draws(batch)))
        response = call_adapter(
            self.engine, "render_column", table, arguments, check_cancel=ctx.check_cancel
        )
        return pl.DataFrame(response.table).with_columns(statistic=pl.lit(param))


class Expression(_ColumnOperator):
    template_params = ("expr",)

    def compute_results(self, batch: pa.Table, params: Params, ctx: RunContext) -> pl.DataFrame:
        return self.render_template("expr", batch, params, ctx)


class LlmText(_ColumnOperator):
    template_params = ("prompt", "system_prompt")

    def compute_results(self, batch: pa.Table, params: Params, ctx: RunContext) -> pl.DataFrame:
        results = self.render_template("prompt", batch, params, ctx).with_columns(system=pl.lit(""))
        if "system_prompt" in params:  # An empty system prompt is omitted, and is not an error.
            system = self.render_template("system_prompt", batch, params, ctx)
            failed = results["code"].is_null() & (system["code"] != _EMPTY).fill_null(False)
            results = results.with_columns(
                *(system[name].zip_with(failed, results[name]) for name in results.columns[1:4]),
                system=system["value"].fill_null(""),
            )
        has_prompt = results["code"].is_null()
        if not has_prompt.any():
            return results
        reply_columns = self._generate_replies(
            batch.filter(has_prompt.to_arrow()), results.filter(has_prompt), params, ctx
        )
        return results.with_columns(
            results[column.name].clone().scatter(has_prompt.arg_true(), column)
            for column in reply_columns
        )

    def _generate_replies(
        self, rows: pa.Table, prompts: pl.DataFrame, params: Params, ctx: RunContext
    ) -> pl.DataFrame:
        proxy = ctx.endpoint

        def poll_proxy() -> None:
            proxy.raise_on_failure()
            ctx.progress(proxy.completed_count, rows.num_rows)

        marked = prompts.select("system", prompt=pl.Series(proxy.markers(rows)) + pl.col("value"))
        arguments: dict[str, Any] = {
            "proxy": {
                "base_url": proxy.base_url,
                "token": proxy.token,
                "model": proxy.model,
                "max_parallel": proxy.max_parallel,
            },
            "inference": {
                n: params[n] for n in ("temperature", "top_p", "max_tokens") if n in params
            },
        }
        error = call_adapter(
            self.engine, "generate_replies", marked.to_arrow(), arguments, check_cancel=poll_proxy
        ).value
        replies = proxy.marked_replies(rows)
        if missing_count := sum(reply is None for reply in replies):
            message = f"Data Designer sent no request for {missing_count:,} rows. {error or ''}"
            raise OperatorError(self.engine.failed_code, message.strip())
        return pl.DataFrame(
            [
                (reply.text, None, None, None)
                if reply.text
                else (None, _NOT_GENERATED, reply.refusal or "empty_reply", reply.message)
                for reply in replies
            ],
            schema=dict.fromkeys(["value", "code", "statistic", "detail"], pl.String),
            orient="row",
        )
