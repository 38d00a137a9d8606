"""The source of a plugin whose operators cover the screen's edge cases."""

MARKUP = '<script>window.ran = 1</script><img src="http://127.0.0.1/x" onerror="window.ran = 1">'

SOURCE = (
    f"MARKUP = {MARKUP!r}"
    + '''
from artisan_dagster.rows.api.threshold_filter import ThresholdFilter

def build_schema(*required, **properties):
    return dict(
        type="object", properties=properties, required=list(required), additionalProperties=False
    )

class Scores(ThresholdFilter):
    """Has thresholds on a numeric column and on the length of the text."""

    reason_code = "low_score"
    manifest = build_manifest(
        "scores",
        params_schema=build_schema(
            column={"type": "string", "default": "score"},
            floor={"type": "number", "exclusiveMinimum": -1000},
            longest={"type": "integer", "multipleOf": 5},
        ),
        thresholds=[
            {"param": "floor", "statistic": "score", "drop_when": "below"},
            {"param": "longest", "statistic": "length", "drop_when": "above"},
        ],
    )

    def compute_statistics(self, batch, params, ctx):
        return {"score": batch[params["column"]], "length": pc.utf8_length(batch["text"])}

class ModelScores(Scores):
    manifest = build_manifest(
        "judged",
        params_schema=Scores.manifest.params_schema,
        thresholds=Scores.manifest.thresholds,
        resources={"endpoint_role": "judge"},
    )

class Markup(ThresholdFilter):
    """Has HTML markup in every text field of its manifest and result."""

    manifest = build_manifest(
        "marked",
        description=MARKUP,
        params_schema=build_schema(
            limit={"type": "integer", "default": 1000, "title": MARKUP, "description": MARKUP,
                   "x-unit": MARKUP, "x-hint": MARKUP},
            choice={"enum": [MARKUP], "default": MARKUP},
        ),
        thresholds=[{"param": "limit", "statistic": MARKUP, "unit": MARKUP, "drop_when": "below"}],
    )

    def compute_statistics(self, batch, params, ctx):
        return {MARKUP: pc.utf8_length(batch["text"])}

    def run(self, batch, params, ctx):
        events = ctx.drop(batch, "marked", MARKUP, statistic_name=MARKUP, statistic_text=MARKUP)
        return OperatorResult(None, [events], report={MARKUP: [{MARKUP: MARKUP}]})

class Waits(Keep):
    def run(self, batch, params, ctx):
        time.sleep(params["seconds"])
        return OperatorResult(None)

class Echoes(RowOperator):
    manifest = build_manifest("echoes", kind="generator")

    def run(self, batch, params, ctx):
        added = batch.select(["text"]).slice(0, 1)
        added = added.set_column(0, "text", pc.utf8_reverse(added["text"]))
        events = ctx.add(added, "echoed", "The first row, backwards.", parents=batch.slice(0, 1))
        return OperatorResult(None, [events], added=added)

FIELDS = build_schema(
    "template",
    template={"type": "string", "title": "Template", "x-widget": "textarea"},
    share={"type": "number", "title": "Share", "minimum": 0, "maximum": 1, "default": 0.5,
           "x-widget": "slider", "x-unit": "ratio", "x-hint": "Prose is near 0.8"},
    tiny={"type": "number", "title": "Tiny"},
    mode={"enum": ["1", 1, "off"], "title": "Mode", "x-widget": "select"},
    no={"type": "boolean", "title": "Strict", "default": False},
    words={"type": "array", "title": "Words", "items": {"type": "string", "maxLength": 5}},
    parts={"type": "array", "title": "Parts", "items": {"enum": ["head", "body"]}},
    salt={"type": "integer", "title": "Salt", "default": 2**63 - 1, "x-advanced": True},
)

def operators():
    waits = Waits("waits", params_schema=build_schema(seconds={"type": "number", "default": 50}))
    fields = [Keep("fields"), Keep("fields", version="2", params_schema=FIELDS)]
    return [Scores(), ModelScores(), Markup(), Echoes(), waits, *fields]
'''
)
