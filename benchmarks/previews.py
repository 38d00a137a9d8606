"""Time previews and threshold statistics over HTTP, on a large stored table and on its source file.

    python -m benchmarks.previews /tmp/previews

If the directory has no store, a JSON Lines file of random words is generated and ingested.
Every request uses a new seed, so no sample is reused. Prints JSON with the first, median and
slowest latency of each request type. The exit code is 1 if any request took over a second.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import polars as pl

from artisan_dagster import IngestRows, PipelineManager

MAX_LATENCY_SECONDS = 1
PARAMS = {"min_length": 300}


def create_corpus(directory: Path, row_count: int) -> None:
    """Generate texts of about 700 characters, and ingest them."""
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = pl.Series(["".join(rng.choice(letters, n)) for n in rng.integers(2, 11, 30_000)])
    (directory / "data").mkdir(parents=True)
    with open(path := directory / "data" / "corpus.jsonl", "wb") as file:
        for start in range(0, row_count, 20_000):
            ids = np.arange(start, min(row_count, start + 20_000))
            word_row_ids = np.repeat(ids, rng.integers(1, 200, len(ids)))
            text = words.gather(rng.zipf(1.1, len(word_row_ids)) % len(words))
            frame = pl.DataFrame({"id": word_row_ids, "text": text}).group_by(
                "id", maintain_order=True
            )
            frame.agg(pl.col("text").str.join(" ")).write_ndjson(file)
    with PipelineManager.create("corpus", directory / "store") as pipeline:
        pipeline.run(IngestRows, name="read", inputs=[path], params={"content_columns": ["text"]})


@contextmanager
def start_server(store: Path, data: Path) -> Iterator[httpx2.Client]:
    """Run `artisan serve`, and yield a client for the routes of `length_band`."""
    command = [sys.executable, "-m", "artisan_dagster.cli", "serve", "--port=0", "--json"]
    command += [f"--store={store}", f"--folder={data}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server_info = json.loads("".join(takewhile("}\n".__ne__, server.stdout)) + "}")
            token = Path(server_info["agent_token_file"]).read_text().strip()
            with httpx2.Client(
                base_url=f"{server_info['url']}/api/v1/operators/length_band/1",
                headers={"Authorization": f"Bearer {token}"},
                timeout=60,
                trust_env=False,
            ) as client:
                yield client
        finally:
            server.terminate()


def measure_latencies(client: httpx2.Client, directory: Path, repeats: int) -> dict[str, Any]:
    inputs = {
        "table": {"table_id": "corpus/read"},
        "file": {"source_id": str(directory / "data" / "corpus.jsonl")},
    }
    seeds, latencies = count(), {}
    for name, input_spec in inputs.items():
        for size in (300, 2000):
            for route in ("preview", "statistics"):
                times = []
                for _ in range(repeats):
                    body = {"input": input_spec, "params": PARAMS, "sample_size": size}
                    start_time = time.perf_counter()
                    response = client.post(f"/{route}", json=body | {"seed": next(seeds)}).json()
                    times.append(round(time.perf_counter() - start_time, 3))
                    assert response.get("status") == "done", response
                    assert response["sample"]["rows"] == min(size, response["sample"]["total_rows"])
                label = f"{route} of {size} from a {name} of {response['sample']['total_rows']}"
                latencies[label] = {
                    "first": times[0],
                    "median": statistics.median(times),
                    "slowest": max(times),
                }
    return latencies


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("-n", "--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if not (directory := options.directory.resolve()).joinpath("store").exists():
        create_corpus(directory, options.rows)
    with start_server(directory / "store", directory / "data") as client:
        time.sleep(3)  # Let the preview worker start, as it does while a user opens the screen.
        latencies = measure_latencies(client, directory, options.repeats)
    print(json.dumps(latencies, indent=2))
    return int(any(times["slowest"] > MAX_LATENCY_SECONDS for times in latencies.values()))


if __name__ == "__main__":
    sys.exit(main())
