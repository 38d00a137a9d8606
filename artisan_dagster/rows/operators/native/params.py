"""Builders for the JSON Schemas of the native operators' params."""

from collections.abc import Sequence
from typing import Any, NoReturn

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import ThresholdSpec
from artisan_dagster.rows.api.row_operator import Params, RowOperator

JsonSchema = dict[str, Any]

_EXTENSIONS = ("unit", "hint", "advanced", "widget")


def declare_params(*required: str, **properties: JsonSchema) -> JsonSchema:
    """Build an operator's `params_schema`."""
    declared = {"type": "object", "properties": properties, "additionalProperties": False}
    return declared | ({"required": list(required)} if required else {})


def declare_param(json_type: str, title: str, description: str, **keywords: Any) -> JsonSchema:
    """Declare one param. `unit`, `hint`, `advanced` and `widget` become `x-` extensions."""
    attributes = {f"x-{name}" if name in _EXTENSIONS else name: v for name, v in keywords.items()}
    return {"type": json_type, "title": title, "description": description, **attributes}


def declare_enum(
    title: str, description: str, values: Sequence[str], **keywords: Any
) -> JsonSchema:
    return declare_param(
        "string", title, description, enum=list(values), widget="select", **keywords
    )


def declare_ratio(title: str, description: str, **keywords: Any) -> JsonSchema:
    bounds = {"minimum": 0, "maximum": 1, "widget": "slider"}
    return declare_param("number", title, description, **bounds | keywords)


def declare_name_list(title: str, description: str, **keywords: Any) -> JsonSchema:
    items = {"type": "string", "minLength": 1}
    return declare_param("array", title, description, items=items, uniqueItems=True, **keywords)


def declare_column(title: str, description: str, **keywords: Any) -> JsonSchema:
    return declare_param("string", title, description, minLength=1, **keywords)


def declare_band(statistic: str, unit: str, low: str, high: str) -> list[ThresholdSpec]:
    """Declare the thresholds that keep `statistic` between the params `low` and `high`."""
    return [
        ThresholdSpec(
            param=low, statistic=statistic, unit=unit, drop_when="below", pair_param=high
        ),
        ThresholdSpec(
            param=high, statistic=statistic, unit=unit, drop_when="above", pair_param=low
        ),
    ]


def raise_invalid_param(name: str, message: str) -> NoReturn:
    """Raise `params_invalid` with a JSON pointer to the param `name`, for forms to highlight."""
    errors = [{"pointer": f"/{name}", "message": message}]
    raise OperatorError("params_invalid", f"{name}: {message}", {"errors": errors})


COLUMN = declare_column(
    "Column", "The column to read. By default, the content columns.", hint="The content columns"
)
SEED = declare_param(
    "integer",
    "Seed",
    "Another number gives another draw. The recipe's seed counts too.",
    default=0,
    advanced=True,
)


class ColumnOperator(RowOperator):
    """An operator whose `column_params` each specify one or more input columns."""

    column_params: Sequence[str] = ("column",)
    reads_json_text = True

    def columns_for(self, params: Params) -> list[str]:
        values = [params[name] for name in self.column_params if name in params]
        return [name for v in values for name in ([v] if isinstance(v, str) else v)]
