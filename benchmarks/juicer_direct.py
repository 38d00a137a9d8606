"""Calls Data-Juicer's operators directly, without this package. Run it with the engine's Python.

    python juicer_direct.py ROWS.jsonl JOBS

JOBS is a JSON list of [name, params]. By default the jobs are chained, the output row count is
printed, and duplicates are found with a set, which is faster than the library's dataset pass.
With --rows each job runs on the full input, and the [index, text] of its output rows are printed.
"""

import json
import sys

from data_juicer.ops import OPERATORS
from data_juicer.utils.lazy_loader import LazyLoader

BATCH_SIZE = 1000


def reject_install(package, *_, **__):
    raise ImportError(f"Data-Juicer would install {package}.")


def apply_operator(operator, name, texts, print_rows):
    if name.endswith("deduplicator"):
        rows = (
            operator.compute_hash({"text": text, "index": index})
            for index, text in enumerate(texts)
        )
        if print_rows:
            import pyarrow as pa
            from datasets import Dataset

            # Computing a fingerprint would use dill, whose pinned release fails on Python 3.14.
            dataset = Dataset(pa.Table.from_pylist(list(rows)), fingerprint="rows")
            yield from ((row["index"], row["text"]) for row in operator.process(dataset)[0])
            return
        seen = set()
        for row in rows:
            if row["__dj__hash"] not in seen:
                seen.add(row["__dj__hash"])
                yield row["index"], row["text"]
        return
    for start in range(0, len(texts), BATCH_SIZE):
        batch_texts = texts[start : start + BATCH_SIZE]
        if name.endswith("filter"):
            batch = {"text": batch_texts, "__dj__stats__": [{} for _ in batch_texts]}
            keep_mask = operator.process_batched(operator.compute_stats_batched(batch))
            yield from (
                (index, texts[index]) for index, keep in enumerate(keep_mask, start) if keep
            )
        elif operator.is_batched_op():
            yield from enumerate(operator.process_batched({"text": batch_texts})["text"], start)
        else:
            yield from enumerate(
                (operator.process_single({"text": t})["text"] for t in batch_texts), start
            )


def main(path, jobs, *flags):
    print_rows = "--rows" in flags
    LazyLoader._install_package = staticmethod(reject_install)
    with open(path, encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    for name, params in json.loads(jobs):
        operator = OPERATORS.modules[name](text_key="text", **params)
        rows = list(apply_operator(operator, name, texts, print_rows))
        if print_rows:
            print(json.dumps(rows))
        else:
            texts = [text for _, text in rows]
    if not print_rows:
        print(len(texts))


if __name__ == "__main__":
    main(*sys.argv[1:])
