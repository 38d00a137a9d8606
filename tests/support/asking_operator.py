"""User-defined operators that call a model, with a recipe and a corpus for them."""

import json

import pyarrow as pa

from artisan_dagster import OperatorManifest, OperatorResult, RowOperator, build_recipe


class Ask(RowOperator):
    manifest = OperatorManifest(
        name="ask", version="1", kind="labeler", resources={"endpoint_role": "generation"}
    )

    def run(self, batch, params, ctx):
        texts = [reply.text for reply in ctx.endpoint.chat(batch, batch["text"])]
        return OperatorResult(batch.append_column("reply", pa.array(texts, pa.string())))


class AskAll(Ask):
    manifest = Ask.manifest.model_copy(update={"name": "ask_all", "scope": "dataset"})

    def run(self, batch, params, ctx):
        return super().run(ctx.input_reader.read_all(), params, ctx)


def build_ask_recipe(step="ask@1", shard_rows=3):
    recipe = {"content_columns": ["text"], "shard_rows": shard_rows, "steps": [step]}
    return build_recipe(recipe, operators=[Ask(), AskAll()])


def write_corpus(directory, texts):
    path = directory / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
