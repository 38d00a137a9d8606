"""`Recipe`: an ordered list of operators with their params, loaded from YAML, JSON or a dict."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from artisan_dagster.core.errors import format_choices
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.row_operator import RowOperator, resolve_operator_params
from artisan_dagster.rows.api.run_context import BATCH_ROWS
from artisan_dagster.rows.registry.operator_registry import Registry

MAX_STEPS = 64
MAX_BYTES = 1 << 20


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RecipeStep(_StrictModel):
    """`operator` is `name@version`, or only the name if `version` is set."""

    operator: str
    version: str | None = Field(default=None, coerce_numbers_to_str=True)
    params: dict[str, Any] = {}
    name: str | None = Field(default=None, pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")

    @field_validator("params", mode="before")
    @classmethod
    def _default_null_params(cls, value: Any) -> Any:
        return {} if value is None else value

    @property
    def ref(self) -> str:
        return self.operator if self.version is None else f"{self.operator}@{self.version}"


class Recipe(_StrictModel):
    """Operators in order, and the settings for reading and keying their input rows.

    Example:
        Recipe.load({"content_columns": ["text"], "steps": [{"operator": "dedup_exact@1"}]})
    """

    name: str = Field(default="recipe", min_length=1, max_length=200)
    description: str = ""
    content_columns: list[str] = []
    seed: int = 0
    on_malformed: Literal["error", "drop"] = "error"
    shard_rows: int = Field(default=BATCH_ROWS, ge=1, le=1_000_000)
    steps: list[RecipeStep] = Field(max_length=MAX_STEPS)

    @field_validator("content_columns", mode="before")
    @classmethod
    def _wrap_single_column(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("steps", mode="before")
    @classmethod
    def _expand_operator_strings(cls, steps: Any) -> Any:
        if not isinstance(steps, list):
            return steps
        return [{"operator": step} if isinstance(step, str) else step for step in steps]

    @classmethod
    def load(cls, source: Recipe | Mapping[str, Any] | str | os.PathLike[str]) -> Self:
        """Load a dict, or a YAML or JSON file, whose stem is the default `name`."""
        if isinstance(source, cls):
            return source
        fields: Any = source
        if isinstance(source, str | os.PathLike):
            fields = _read_yaml(Path(source))
            fields = {"name": Path(source).stem} | fields if isinstance(fields, dict) else fields
        try:
            return cls.model_validate(fields)
        except ValidationError as validation_error:
            errors = list(map(_format_validation_error, validation_error.errors()))
            message = " ".join(
                f"{e['pointer'][1:] or 'recipe'}: {e['message']}" for e in errors[:10]
            )
            raise OperatorError("recipe_invalid", message, {"errors": errors}) from None

    def resolve_steps(self, registry: Registry) -> list[tuple[RowOperator, dict[str, Any]]]:
        """Return each step's operator and validated params. An error names the invalid step."""
        resolved_steps = []
        for index, step in enumerate(self.steps):
            with annotate_step_errors(index):
                operator = registry.get(step.ref)
                resolved_steps.append((operator, resolve_operator_params(operator, step.params)))
        return resolved_steps


@contextmanager
def annotate_step_errors(index: int) -> Iterator[None]:
    """Add the step `index` to the message and details of an `OperatorError`."""
    try:
        yield
    except OperatorError as error:
        message = f"Step {index + 1} of the recipe: {error.message}"
        raise OperatorError(error.code, message, error.details | {"index": index}) from None


def _read_yaml(path: Path) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        if path.stat().st_size > MAX_BYTES:
            raise OperatorError("recipe_invalid", f"{path} exceeds the recipe limit of 1 MiB.")
        # In YAML 1.2, `no` is text and `1e5` a number.
        return YAML(typ="safe", pure=True).load(path)
    except OperatorError:
        raise
    except OSError as error:
        raise OperatorError("recipe_invalid", f"Cannot read {path}: {error.strerror}.") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise OperatorError("recipe_invalid", f"{path} is not valid YAML: {error}") from None


def _format_validation_error(error: Any) -> dict[str, str]:
    location, message = error["loc"], f"{error['msg']}."
    if error["type"] == "extra_forbidden":
        model = RecipeStep if len(location) > 1 else Recipe
        message = f"There is no such key. {format_choices(location[-1], model.model_fields)}"
    elif error["type"] == "model_type":
        message = f"It must be a mapping with the key {'operator' if location else 'steps'!r}."
    return {"pointer": "".join(f"/{part}" for part in location), "message": message}
