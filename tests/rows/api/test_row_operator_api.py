"""Manifests, the schema subset, params, the registry and recipes."""

import pyarrow as pa
import pytest
from sample_row_operators import CallbackOperator, MaxLengthFilter, build_schema

from artisan_dagster import (
    InputError,
    OperatorError,
    OperatorManifest,
    OperatorResult,
    Recipe,
    Registry,
    RowOperator,
    apply_operator,
    build_recipe,
    plan_upgrade,
)

TABLE = pa.table({"text": ["bad", "fine"]})


class ParamsReporter(RowOperator):
    def __init__(self, version="1", **properties):
        self.manifest = OperatorManifest(
            name="report_params",
            version=version,
            kind="report",
            scope="dataset",
            params_schema=build_schema(**properties),
        )

    def run(self, batch, params, ctx):
        return OperatorResult(None, report=params)


def expect_error(code, function, *arguments, **options):
    with pytest.raises(OperatorError) as caught:
        function(*arguments, **options)
    assert caught.value.code == code
    return caught.value


@pytest.mark.parametrize(
    ("keyword", "property_schema"),
    [
        *((name, {"type": "string", name: {}}) for name in ["$ref", "oneOf", "anyOf", "allOf"]),
        *((name, {"type": "string", name: {}}) for name in ["not", "if", "format", "x-other"]),
        ("type", {"type": "object", "properties": {}}),
        ("type", {"type": ["string", "null"]}),
        ("type", {"type": "array", "items": {"type": "array", "items": {"type": "string"}}}),
        ("type", {"title": "No type"}),
        ("items", {"type": "array"}),
        ("minimum", {"type": "string", "minimum": 1}),
        ("minimum", {"type": "number", "minimum": "1"}),
        ("pattern", {"type": "string", "pattern": "("}),
        ("enum", {"enum": [{"a": 1}]}),
        ("x-widget", {"type": "string", "x-widget": "dial"}),
    ],
)
def test_a_schema_outside_the_subset_is_rejected_naming_the_keyword(keyword, property_schema):
    error = expect_error("operator_invalid_manifest", ParamsReporter, p=property_schema)
    assert error.details["keyword"] == keyword and repr(keyword) in str(error)


@pytest.mark.parametrize(
    ("expected_text", "fields"),
    [
        ("additionalProperties", {"params_schema": {"type": "object"}}),
        ("patternProperties", {"params_schema": build_schema() | {"patternProperties": {}}}),
        ("required", {"params_schema": build_schema() | {"required": ["absent"]}}),
        ("name", {"name": "Bad-Name"}),
        ("kind", {"kind": "shredder"}),
        ("colour", {"colour": "red"}),
        ("'cut'", {"thresholds": [{"param": "cut", "statistic": "s", "drop_when": "below"}]}),
        ("endpoint_role", {"resources": {"needs_lease": True}}),
    ],
)
def test_an_invalid_manifest_is_rejected(expected_text, fields):
    arguments = {"name": "fine", "version": "1", "kind": "filter"} | fields
    assert expected_text in str(
        expect_error("operator_invalid_manifest", OperatorManifest, **arguments)
    )


def test_manifest_identity_depends_only_on_content():
    first, equal, other = (
        ParamsReporter(p={"type": kind}).manifest for kind in ("string", "string", "number")
    )
    assert first.identity == equal.identity != other.identity


def test_thresholds_require_compute_statistics():
    operator = ParamsReporter(cut={"type": "number"})
    cut = {"param": "cut", "statistic": "s", "drop_when": "below"}
    operator.manifest = OperatorManifest(**operator.manifest.model_dump() | {"thresholds": [cut]})
    assert "compute_statistics" in str(
        expect_error("operator_invalid_manifest", Registry, None, [operator])
    )


@pytest.mark.parametrize(
    ("property_schema", "valid_values", "invalid_values"),
    [
        (
            {"type": "integer", "minimum": 1, "exclusiveMaximum": 9},
            [1, 8.0],
            [0, 9, 1.5, "1", True],
        ),
        ({"type": "number", "multipleOf": 0.1}, [0.3, 2], [0.25, float("nan"), False]),
        ({"type": "string", "pattern": "b", "maxLength": 3}, ["abc"], ["a", "abcd", 1]),
        ({"type": "boolean"}, [True], [1, "true"]),
        ({"enum": ["a", 2]}, ["a", 2], ["b", "2"]),
        ({"const": "a"}, ["a"], ["b"]),
        (
            {"type": "array", "items": {"type": "string"}, "minItems": 1, "uniqueItems": True},
            [["a", "b"]],
            [[], ["a", "a"], [1], "a"],
        ),
    ],
)
def test_params_are_checked_against_the_schema(property_schema, valid_values, invalid_values):
    operator = ParamsReporter(json=property_schema)
    for value in valid_values:
        assert apply_operator(operator, {"json": value}, TABLE, ["text"]).report == {"json": value}
    for value in invalid_values:
        error = expect_error(
            "params_invalid", apply_operator, operator, {"json": value}, TABLE, ["text"]
        )
        assert error.details["errors"][0]["pointer"].startswith("/json")


def test_a_default_is_checked_like_a_value():
    operator = ParamsReporter(size={"type": "integer", "minimum": 1, "default": 0})
    assert "size" in str(
        expect_error("params_invalid", apply_operator, operator, {}, TABLE, ["text"])
    )


def test_an_operator_receives_defaults_and_no_unset_param():
    operator = ParamsReporter(a={"type": "integer", "default": 2}, b={"type": "string"})
    assert apply_operator(operator, None, TABLE, ["text"]).report == {"a": 2}


def test_the_context_has_a_temporary_directory_and_rejects_invalid_use():
    directories = []

    def check_context(batch, ctx):
        directories.append(ctx.tmp_dir)
        assert ctx.tmp_dir.is_dir() and ctx.content_columns == ["text"] and not ctx.sample
        expect_error("endpoint_role_missing", lambda: ctx.endpoint)
        expect_error("event_invalid", ctx.drop, batch, "code", ["One.", " "], statistic_name="s")
        expect_error("event_invalid", ctx.drop, batch, "code", "Why.")
        expect_error(
            "event_invalid", ctx.drop, batch, "c", "r", statistic_name="s", statistic_value=[1]
        )
        return (None,)

    apply_operator(CallbackOperator("filter", check_context), {}, TABLE, ["text"])
    assert not directories[0].exists()


@pytest.mark.parametrize(
    ("step", "code", "expected_text"),
    [
        ({"operator": "lenght_band@1"}, "operator_not_found", "Did you mean 'length_band'"),
        ({"operator": "length_band@7"}, "version_unavailable", "'length_band@1'"),
        ({"operator": "length_band"}, "version_unavailable", "without its version"),
        (
            {"operator": "length_band@1", "params": {"min_lenght": 1}},
            "params_invalid",
            "Did you mean 'min_length'",
        ),
        (
            {"operator": "length_band@1", "params": {"min_length": 9, "max_length": 1}},
            "params_invalid",
            "min_length",
        ),
        ({"operator": "length_band@1", "parms": {}}, "recipe_invalid", "Did you mean 'params'"),
    ],
)
def test_an_invalid_recipe_is_rejected_at_build_time(step, code, expected_text):
    error = expect_error(code, build_recipe, {"steps": [{"operator": "dedup_exact@1"}, step]})
    assert expected_text in str(error) and ("Step 2" in str(error) or "steps/1" in str(error))


def test_overridden_params_are_validated(pipeline):
    recipe = build_recipe({"content_columns": ["text"], "steps": ["length_band@1"]})
    with pytest.raises(InputError, match="Did you mean 'min_length'"):
        pipeline.run(recipe, ["absent.jsonl"], {"length_band": {"min_lenght": 1}})
    with pytest.raises(InputError, match="params_invalid"):
        pipeline.run(recipe, ["absent.jsonl"], {"length_band": {"min_length": 9, "max_length": 1}})


def test_a_recipe_file_accepts_shorthand_and_rejects_invalid_yaml(tmp_path):
    path = tmp_path / "clean.yaml"
    path.write_text(
        "content_columns: text\nsteps:\n- {operator: length_band, version: 1, params: {max_length: 1e5}}\n"
        "- operator: metadata_value_filter@1\n  params: {column: lang, values: [no]}\n"
        "- operator: dedup_exact@1\n  params:\n",
        encoding="utf-8-sig",
    )
    recipe = Recipe.load(path)
    params = [params for _, params in recipe.resolve_steps(Registry())]
    assert (recipe.name, params[0]["max_length"], params[1]["values"]) == ("clean", 100_000, ["no"])
    for text, expected_text in (
        ("steps: []\nsteps: []", "duplicate key"),
        ("steps: [", "line 1"),
        ("", "steps"),
    ):
        path.write_text(text)
        assert expected_text in str(expect_error("recipe_invalid", Recipe.load, path))
    assert "64" in str(
        expect_error("recipe_invalid", Recipe.load, {"steps": ["dedup_exact@1"] * 65})
    )


def test_a_duplicate_ref_disables_both_operators_and_no_other():
    registry = Registry(operators=[MaxLengthFilter(), MaxLengthFilter()])
    assert [entry.state for entry in registry.list_versions("max_length")] == ["duplicate"] * 2
    expect_error("operator_not_allowed", registry.get, "max_length@1")
    assert registry.get("dedup_exact@1").manifest.kind == "deduplicator"


def test_an_upgrade_plan_validates_the_old_params_against_the_new_version():
    old = ParamsReporter(size={"type": "integer", "default": 1}, mode={"type": "string"})
    new = ParamsReporter("2", size={"type": "integer", "default": 5})
    steps = [
        {"operator": "report_params@1", "params": params} for params in ({"size": 2}, {"mode": "x"})
    ]
    steps += ["dedup_exact@1", "missing@1"]
    compatible, incompatible, unchanged, missing = plan_upgrade(
        {"steps": steps}, Registry(operators=[old, new])
    )
    assert (compatible["from"], compatible["to"], compatible["params_valid"]) == ("1", "2", True)
    assert compatible["changes"] == ["params.size.default: 1 -> 5", "params.mode is removed"]
    assert not incompatible["params_valid"] and incompatible["errors"][0]["pointer"] == "/mode"
    assert (unchanged["to"], unchanged["changes"], missing["to"]) == ("1", [], None)
