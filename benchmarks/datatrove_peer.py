"""The two row benchmark jobs, implemented with datatrove. Runs in the peer's virtual environment.

    python -m benchmarks.datatrove_peer clean|minhash SHARDS WORK     writes the kept rows to WORK/kept

It uses one task per shard, forked workers, no compression, and whitespace tokenization, which
avoids the cost of a language-specific tokenizer.
"""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.filters import LambdaFilter
from datatrove.pipeline.formatters.base import BaseFormatter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import WordTokenizer

from benchmarks.cleaning import normalize_whitespace, passes_filters

BANDS, BAND_WIDTH = 16, 8


class WhitespaceFormatter(BaseFormatter):
    def format(self, text):
        return normalize_whitespace(text)


class WhitespaceTokenizer(WordTokenizer):
    word_tokenize = staticmethod(str.split)
    sent_tokenize = span_tokenize = None


def get_text(document) -> str:
    return document.text


def run_cleaning_stages(run_stage, shard_directory, working_directory):
    config = dedup.ExactDedupConfig(content_getter=get_text)
    passed, hashes, duplicates = (
        f"{working_directory}/{name}" for name in ("passed", "hashes", "copies")
    )
    run_stage(
        JsonlReader(shard_directory),
        WhitespaceFormatter(),
        LambdaFilter(lambda document: passes_filters(document.text)),
        JsonlWriter(passed, compression=None),
        dedup.ExactDedupSignature(hashes, config),
    )
    run_stage(dedup.ExactFindDedups(hashes, duplicates, config), tasks=1)
    return JsonlReader(passed), dedup.ExactDedupFilter(duplicates, config)


def run_minhash_stages(run_stage, shard_directory, working_directory):
    config = dedup.MinhashConfig(n_grams=5, num_buckets=BANDS, hashes_per_bucket=BAND_WIDTH)
    hashes, pairs, duplicates = (
        f"{working_directory}/{name}" for name in ("hashes", "pairs", "copies")
    )
    run_stage(
        JsonlReader(shard_directory),
        dedup.MinhashDedupSignature(hashes, config, language=WhitespaceTokenizer()),
    )
    run_stage(dedup.MinhashDedupBuckets(hashes, pairs, config=config), tasks=BANDS)
    run_stage(dedup.MinhashDedupCluster(pairs, duplicates, config), tasks=1)
    return JsonlReader(shard_directory), dedup.MinhashDedupFilter(duplicates)


def main(job, shard_directory, working_directory):
    shard_count = len(list(Path(shard_directory).iterdir()))

    def run_stage(*steps, tasks=shard_count):
        logs = f"{working_directory}/logs/{type(steps[-1]).__name__}"
        options = {"workers": min(shard_count, tasks), "logging_dir": logs, "start_method": "fork"}
        LocalPipelineExecutor(list(steps), tasks=tasks, **options).run()

    final_steps = {"clean": run_cleaning_stages, "minhash": run_minhash_stages}[job](
        run_stage, shard_directory, working_directory
    )
    run_stage(*final_steps, JsonlWriter(f"{working_directory}/kept", compression=None))


if __name__ == "__main__":
    main(*sys.argv[1:])
