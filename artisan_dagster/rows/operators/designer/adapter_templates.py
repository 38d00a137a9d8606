"""Renders templates row by row in the library's sandbox. Runs in the engine.

The library's loop reports no cause for a dropped row, and decodes any text that is valid JSON.
"""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import pyarrow as pa
from adapter_values import Null, to_json_value, to_template_value  # type: ignore[import-not-found]
from data_designer.engine.processing.ginja.environment import UserTemplateSandboxEnvironment
from jinja2.exceptions import SecurityError

_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.IGNORECASE)
_MAX_POWER_BITS = 1 << 16


class RenderResult(NamedTuple):
    """A row's `value`, or the reason `code` and `detail` of its failure."""

    value: Any = None
    code: str | None = None
    detail: str | None = None


class TemplateSandbox(UserTemplateSandboxEnvironment):  # type: ignore[misc]
    """The library's sandbox, changed so that null renders as empty and output is deterministic."""

    intercepted_binops = frozenset(["-", "*", "**"])

    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__(list(columns), finalize=lambda value: "" if value is None else value)
        self.undefined = Null
        self.tests["none"] = Null().__eq__
        find_jsonpath = self.filters["jsonpath"]
        self.filters["jsonpath"] = lambda value, path: to_template_value(
            find_jsonpath(to_json_value(value), path)
        )

    def unsafe_undefined(self, value: Any, attribute: str) -> NoReturn:
        """Raise SecurityError. The library would silently render an empty string."""
        raise SecurityError(f".{attribute} is not allowed. For a field, write [{attribute!r}].")

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            if (abs(left).bit_length() - 1) * right > _MAX_POWER_BITS:
                raise OverflowError("The power is too large.")
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                is_repetition = isinstance(sequence, str | list | tuple) and isinstance(count, int)
                if is_repetition and len(sequence) * count > self.max_rendered_len:
                    raise OverflowError("The repeated value is too long.")
        result = super().call_binop(context, operator, left, right)
        return sorted(result, key=repr) if isinstance(result, set) else result

    def validate_rendered_text(self, text: str, user_template: str, record: Any) -> None:
        """Reject memory addresses, except those in the input. The library rejects those too."""
        self._assert_rendered_text_length(text)
        text.encode()
        if addresses := _ADDRESS.findall(text):
            input_text = f"{user_template} {record!r}".lower()
            if any(address.lower() not in input_text for address in addresses):
                raise ValueError(
                    "It printed an object, not a value. Call a method with (), and put | list "
                    "after unique, reverse and items."
                )


def render_rows(table: "pa.Table", template: str, salt: str) -> Iterator[RenderResult]:
    """Render each row. The last column is the row's draw, which seeds `random` and `lipsum`."""
    *columns, draw = table.column_names
    sandbox = TemplateSandbox(columns)
    sandbox.validate_template(template)
    compiled = sandbox.from_string(template)
    for row in table.to_pylist():
        random.seed(f"{row.pop(draw)!r} {salt}")
        try:
            text = compiled.render(to_template_value(row))
            sandbox.validate_rendered_text(text, template, row)
        except Exception as error:
            yield RenderResult(code="dd.render_error", detail=f"{type(error).__name__}: {error}")
        else:
            yield RenderResult(text) if text.strip() else RenderResult(code="dd.empty_render")
