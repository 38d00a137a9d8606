"""The adapter actions for Data Designer. This module runs in the engine's environment."""

import json
import math
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import data_designer.config as dd
import pyarrow as pa
from adapter_catalogue import describe_operators as describe_operators
from adapter_internals import cast_expression_text, disable_reply_parser
from adapter_templates import RenderResult, TemplateSandbox, render_rows
from data_designer.engine.column_generators.generators.expression import ExpressionColumnGenerator

_ARROW_TYPES = {
    "str": pa.large_string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
}
_UNLIMITED_TIMEOUT_SECONDS = 10**7
_MAX_DETAIL_LENGTH = 300

disable_reply_parser()


def check_template(table: None, template: str, columns: list[str]) -> tuple[None, str | None]:
    """Return the library's validation error for `template`, or None if it is valid."""
    try:
        TemplateSandbox(columns).validate_template(template)
    except Exception as error:
        return None, str(error)
    return None, None


def render_column(
    table: "pa.Table", template: str, salt: str, dtype: str = "str"
) -> tuple["pa.Table", None]:
    """Return a table with each row's rendered `value`, or its error `code` and `detail`."""
    config = dd.ExpressionColumnConfig(name="value", expr="{{ value }}", dtype=dtype)
    generator = ExpressionColumnGenerator(config, None)
    results = [
        result if result.code or dtype == "str" else _cast_text(generator, result.value)
        for result in render_rows(table, template, salt)
    ]
    columns = {
        "value": pa.array([result.value for result in results], _ARROW_TYPES[dtype]),
        "code": _build_string_array(result.code for result in results),
        "detail": _build_string_array(
            result.detail and result.detail[:_MAX_DETAIL_LENGTH] for result in results
        ),
    }
    return pa.table(columns), None


def _build_string_array(values: Iterable[str | None]) -> "pa.Array":
    return pa.array(list(values), pa.large_string())


def _cast_text(generator: Any, text: str) -> RenderResult:
    """Cast `text` as the library does, except where its result would be wrong."""
    dtype, text = generator.config.dtype, text.strip()
    with suppress(OverflowError, ValueError):
        value = cast_expression_text(generator, text)
        if dtype == "bool" and text.lower() not in ("true", "false"):
            number = float(text)  # The library casts "yes" and 0.5 to False.
            return RenderResult(number != 0) if not math.isnan(number) else _build_cast_error(text)
        if dtype == "int":
            with suppress(ValueError):
                value = int(text)  # The library converts via float, which rounds a long id.
            pa.scalar(value, _ARROW_TYPES[dtype])
        return RenderResult(value)
    return _build_cast_error(text)


def _build_cast_error(text: str) -> RenderResult:
    return RenderResult(code="dd.type_cast_error", detail=text)


def generate_replies(
    table: "pa.Table", proxy: dict[str, Any], inference: dict[str, Any]
) -> tuple[None, str | None]:
    """Generate a reply to each rendered prompt in `table`, through the model proxy.

    The proxy stores the replies by row, so none are returned. Return the library's error message, or
    None. The library raises whenever all rows are dropped, which one rejected request can cause.
    """
    from data_designer.interface import DataDesigner
    from data_designer.interface.errors import DataDesignerGenerationError

    class UnprofiledDesigner(DataDesigner):  # type: ignore[misc]
        """Disables profiling, which downloads a tokenizer vocabulary and fails on a single row."""

        def _create_dataset_profiler(self, *arguments: Any, **options: Any) -> Any:
            return self

        def profile_dataset(self, *arguments: Any) -> None:
            return None

    # The proxy handles retries and timeouts. A retry in the library would be billed twice.
    parameters = dd.ChatCompletionInferenceParams(
        max_parallel_requests=proxy["max_parallel"], timeout=_UNLIMITED_TIMEOUT_SECONDS, **inference
    )
    model = dd.ModelConfig(
        alias="model",
        model=proxy["model"],
        provider="proxy",
        inference_parameters=parameters,
        skip_health_check=True,
    )
    builder = dd.DataDesignerConfigBuilder(model_configs=[model])
    # The library decodes any string that is valid JSON, so encode each string once.
    seed = {name: list(map(json.dumps, table[name].to_pylist())) for name in table.column_names}
    builder.with_seed_dataset(dd.DataFrameSeedSource(df=pa.table(seed).to_pandas()))
    builder.add_column(
        dd.LLMTextColumnConfig(
            name="reply", prompt="{{ prompt }}", system_prompt="{{ system }}", model_alias="model"
        )
    )
    provider = dd.ModelProvider(name="proxy", endpoint=proxy["base_url"], api_key=proxy["token"])
    with tempfile.TemporaryDirectory() as artifact_directory:
        designer = UnprofiledDesigner(
            artifact_directory, model_providers=[provider], auto_configure_logging=False
        )
        designer.set_run_config(
            dd.RunConfig(
                disable_early_shutdown=True,
                max_conversation_restarts=0,
                otel_metrics_port=None,
                jinja_rendering_engine="native",  # The user's templates are already rendered.
            )
        )
        try:
            designer.create(builder, num_records=table.num_rows)
        except DataDesignerGenerationError as error:
            return None, str(error)
    return None, None
