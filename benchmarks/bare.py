"""Time the operations of `workload.py` in a bare loop: a lower bound for per-item execution.

    python -m benchmarks.bare 100000

It calls each operation's three phases for each item, on every CPU, and passes the input as a file
named after the item. It has no artifact objects, ids, cache, lineage or store.
"""

import json
import os
import sys
import tempfile
import time
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import operations as ops

Item = tuple[str, Any]
CHUNK_SIZE = 500


def create_draft(content: Any, original_name: str, step_number: int) -> Item:
    return original_name.rpartition(".")[0], content


def unwrap_result(success: bool, artifacts: dict[str, list[Item]]) -> list[Item]:
    return next(iter(artifacts.values()))


def run_chunk(operation: Any, root: Path, items: list[Item]) -> list[Item]:
    working_directory, output_items = Path(tempfile.mkdtemp(dir=root)), []
    (output_directory := working_directory / "outputs").mkdir()
    path = f"{working_directory}/input"
    with open(path, "wb", buffering=0) as file:  # Renaming one file is cheaper than creating many.
        for name, content in items:
            os.rename(path, path := f"{working_directory}/{name}.csv")
            os.pwrite(file.fileno(), content, 0)
            tables = {"table": [SimpleNamespace(original_name=name, materialized_path=path)]}
            prepared = operation.preprocess(None, SimpleNamespace(input_artifacts=tables))
            value = operation.execute(
                None, SimpleNamespace(inputs=prepared, execute_dir=output_directory)
            )
            files = [] if value else list(output_directory.iterdir())
            postprocess_input = SimpleNamespace(
                file_outputs=files, memory_outputs=value, step_number=0
            )
            output_items += operation.postprocess(None, postprocess_input)
            for output in files:
                os.unlink(output)
    return output_items


def run_loop(count: int, root: Path) -> list[int]:
    """Return the indices of the items that pass the filter."""
    (source := root / "source").mkdir()
    with get_context("fork").Pool() as pool:
        ops.Generate.execute(
            SimpleNamespace(params=SimpleNamespace(count=count)),
            SimpleNamespace(execute_dir=source),
        )
        files = [source / name for name in sorted(os.listdir(source))]
        items = ops.draft_tables(SimpleNamespace(file_outputs=files, step_number=0))
        for operation in (ops.Transform, ops.Score):
            chunks = (items[index : index + CHUNK_SIZE] for index in range(0, count, CHUNK_SIZE))
            output_chunks = pool.imap(partial(run_chunk, operation, root), chunks)
            items = [item for chunk in output_chunks for item in chunk]
    return [index for index, (_, scores) in enumerate(items) if scores["mean"] > ops.THRESHOLD]


def main() -> None:
    count, artifact_class = int(sys.argv[1]), SimpleNamespace(draft=create_draft)
    ops.schemas = SimpleNamespace(
        DataArtifact=artifact_class, MetricArtifact=artifact_class, ArtifactResult=unwrap_result
    )
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        os.environ["BENCH_EXECUTION_LOG"] = f"{root}/executions"
        start_time = time.perf_counter()
        passed = run_loop(count, Path(root))
        seconds = time.perf_counter() - start_time
    if passed != ops.compute_expected_indices(count):
        sys.exit("The bare loop returned an incorrect result.")
    print(json.dumps({"mode": "bare", "wall_s": round(seconds, 3)}))


if __name__ == "__main__":
    main()
