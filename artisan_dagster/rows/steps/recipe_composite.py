"""`build_recipe`: compiles a recipe to a composite, which any pipeline can run."""

import os
from collections.abc import Iterable, Mapping
from enum import StrEnum
from itertools import count
from typing import Any, ClassVar

from pydantic import BaseModel, Field, create_model

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError
from artisan_dagster.operations.specs import InputSpec, OutputSpec
from artisan_dagster.planning.composite import CompositeContext, CompositeDefinition
from artisan_dagster.rows.api.params_schema import build_params_model, dump_params
from artisan_dagster.rows.api.row_operator import RowOperator, get_hook, resolve_operator_params
from artisan_dagster.rows.registry.operator_registry import Registry
from artisan_dagster.rows.steps.ingest import IngestRows
from artisan_dagster.rows.steps.recipe import Recipe
from artisan_dagster.rows.steps.row_step import RowStep, row_operation
from artisan_dagster.rows.steps.table_step import ROWS
from artisan_dagster.store.layout import StrPath


class RecipeComposite(CompositeDefinition):
    """The base of the classes that `build_recipe` creates. `params` has one model per step."""

    takes_paths = True

    class InputRole(StrEnum):
        rows = ROWS

    class OutputRole(StrEnum):
        rows = ROWS

    inputs = {ROWS: InputSpec(description="Row files, or a table.")}
    outputs = {ROWS: OutputSpec(artifact_type=ArtifactTypes.ROWS, description="The curated table.")}

    recipe: ClassVar[Recipe]
    operations: ClassVar[dict[str, type[RowStep]]]

    params: BaseModel

    @classmethod
    def list_param_files(cls) -> list[str]:
        """Return the file paths in the params of the recipe's steps."""
        paths = []
        for step, operation in zip(cls.recipe.steps, cls.operations.values(), strict=True):
            operator = operation.binding.operator
            paths += get_hook(operator, "files_for")(resolve_operator_params(operator, step.params))
        return paths

    def compose(self, ctx: CompositeContext) -> None:
        rows = ctx.input(ROWS)
        sources = rows if isinstance(rows, list) else [rows]
        if (
            any(getattr(source, "artifact_type", None) != ArtifactTypes.ROWS for source in sources)
            or len(sources) > 1
        ):
            ingest_params = self.recipe.model_dump(include=set(IngestRows.Params.model_fields))
            rows = ctx.run(IngestRows, rows, ingest_params).output(ROWS)
        elif not self.operations:
            raise InputError(f"The recipe {self.name!r} has no step to run on this table.")
        for (name, operation), (_, params) in zip(
            self.operations.items(), self.params, strict=True
        ):
            rows = ctx.run(operation, rows, dump_params(params), name=name).output(ROWS)
        ctx.output(ROWS, rows)


def build_recipe(
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str],
    *,
    delta_root: StrPath | None = None,
    operators: Iterable[RowOperator] = (),
) -> type[RecipeComposite]:
    """Validate `recipe`, and return a composite that runs it on row files or on a table.

    `operators` are registered in addition to the built-in ones. `delta_root` is the store whose
    allowlist enables plugins. A run or the Launchpad can override a step's params by step name.

    Example:
        Clean = build_recipe("clean.yaml")
        pipeline.run(Clean, inputs=["corpus/"], params={"length_band": {"min_length": 200}})
    """
    recipe = Recipe.load(recipe)
    operations: dict[str, type[RowStep]] = {}
    fields: dict[str, Any] = {}
    resolved = recipe.resolve_steps(Registry(delta_root, operators))
    for step, (operator, params) in zip(recipe.steps, resolved, strict=True):
        manifest = operator.manifest
        base_name = step.name or manifest.name
        names = (base_name if n == 1 else f"{base_name}_{n}" for n in count(1))
        name = next(n for n in names if n not in operations and not hasattr(BaseModel, n))
        operations[name] = row_operation(
            operator, seed=recipe.seed, content_columns=recipe.content_columns
        )
        model = build_params_model(manifest.params_schema, params)
        fields[name] = model, Field(default_factory=model, description=manifest.description)
    overrides_model = create_model("Params", **fields)
    composite_class = create_model(
        "Recipe",
        __base__=RecipeComposite,
        __module__=__name__,
        params=(overrides_model, Field(default_factory=overrides_model)),
    )
    composite_class.name, composite_class.recipe, composite_class.operations = (
        recipe.name,
        recipe,
        operations,
    )
    composite_class.description = recipe.description or " → ".join(
        step.ref for step in recipe.steps
    )
    return composite_class
