"""A small corpus, a store that holds it as a table, and a plugin whose operator misbehaves."""

import json

from artisan_dagster import PipelineManager
from artisan_dagster.rows.registry.allowlist import Allowlist, Subject
from artisan_dagster.rows.steps.recipe_composite import build_recipe
from artisan_dagster.rows.table.row_table import RowTable

SCRIPT = "<script>alert(1)</script>\x1b[2J"
TEXTS = [
    SCRIPT,
    "twice",
    "twice",
    "two  spaces ",
    *(f"{n} " + "word " * n + "end" for n in range(96)),
]
TABLE = {"table_id": "corpus/read"}

MISBEHAVING_SOURCE = """
class Misbehaving(RowOperator):
    manifest = build_manifest(
        "misbehaving",
        params_schema={
            "type": "object",
            "additionalProperties": False,
            "properties": {"action": {"type": "string"}, "file": {"type": "string"}},
        },
    )

    def files_for(self, params):
        return [params["file"]] if "file" in params else []

    def check_params(self, params):
        if "file" in params and os.path.isfile(params["file"]):
            raise ValueError(open(params["file"]).read())
        if params.get("action") == "hang_in_check":
            time.sleep(600)

    def run(self, batch, params, ctx):
        print("noise on standard output", flush=True)
        match params.get("action"):
            case "hang":
                open(f"{MARKER}.hanging.{os.getpid()}", "w").close()
                time.sleep(600)
            case "crash":
                os.kill(os.getpid(), 9)
            case "exit":
                sys.exit(4)
            case "raise":
                raise KeyError("lost")
            case "raise_surrogate":
                raise ValueError("bad \\ud800 text")
            case "lose_row":
                return OperatorResult(batch.slice(1))
        return OperatorResult(None)

class NonFinite(Keep):
    def compute_statistics(self, batch, params, ctx):
        return {"score": [None, float("nan"), float("inf"), 0.0]}

def operators():
    strict = {"type": "object", "additionalProperties": False}
    threshold_schema = strict | {"properties": {"min_score": {"type": "number"}}}
    spec = {"param": "min_score", "statistic": "score", "drop_when": "below"}
    nonfinite = NonFinite("nonfinite", params_schema=threshold_schema, thresholds=[spec])
    level_schema = strict | {"properties": {"level": {"type": "integer"}}, "required": ["level"]}
    versions = [Keep("versioned"), Keep("versioned", version="2", params_schema=level_schema)]
    return [Misbehaving(), *versions, nonfinite]
"""


def write_corpus(directory, texts=TEXTS):
    directory.mkdir(exist_ok=True)
    lines = (json.dumps({"text": text, "n": n}) + "\n" for n, text in enumerate(texts))
    (path := directory / "corpus.jsonl").write_text("".join(lines))
    return path


def run_recipe(store, corpus, steps, name="read", **options):
    recipe = {"content_columns": ["text"], "shard_rows": 30, "steps": steps}
    with PipelineManager.create("corpus", store) as pipeline:
        composite = build_recipe(recipe, delta_root=store)
        result = pipeline.run(composite, name=name, inputs=[corpus], **options)
    return RowTable.of(result)


def allow_misbehaving(site, store):
    site.install("misbehaving-ops", source=MISBEHAVING_SOURCE)
    Allowlist(store).record_decision(
        Subject("misbehaving-ops", "1.0", "misbehaving"), "allow", "For the tests."
    )
