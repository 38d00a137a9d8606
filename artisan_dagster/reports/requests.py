"""`model_requests`: the log of operators' model requests and their outcomes."""

import msgspec
import polars as pl

from artisan_dagster.core.redaction import redact_text
from artisan_dagster.llm import response_cache
from artisan_dagster.operations.table_operation import RunEnvironment
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.store import Store

_INTEGER_COLUMNS = ("occurrence", "status", "attempts", "prompt_tokens", "completion_tokens")
_SCHEMA = dict.fromkeys(response_cache.RequestRecord.__struct_fields__, pl.String()) | {
    "time": pl.Datetime("us", "UTC"),
    "latency_seconds": pl.Float64(),
    **dict.fromkeys(_INTEGER_COLUMNS, pl.Int64()),
}


def model_requests(delta_root: StrPath, *, replies: bool = False) -> pl.DataFrame:
    """Return one row per request in a store, oldest first, including failed and unfinished steps.

    `outcome` is answered, reused, refused or failed. `row_key` and `occurrence` are the row's
    identity, and `step_id` identifies the step. `replies` adds the server's JSON, as `reply`.

    Example:
        model_requests("runs/delta").group_by("step_name", "outcome").agg(pl.sum("prompt_tokens"))
    """

    def build_row(record: response_cache.RequestRecord) -> tuple[object, ...]:
        # Earlier releases stored the reason unredacted.
        record.reason = record.reason and redact_text(record.reason)
        *fields, reply = msgspec.structs.astuple(record)
        include_reply = replies and reply != response_cache.NO_REPLY
        return *fields, bytes(reply).decode() if include_reply else None

    cache_directory = RunEnvironment(delta_root=Store(delta_root).root).cache_dir
    files = (cache_directory / response_cache.DIRECTORY_NAME).glob("*/*.jsonl")
    rows_by_file = (
        [build_row(record) for _, record in response_cache.read_records(file)] for file in files
    )
    frames = [pl.DataFrame(rows, schema=_SCHEMA, orient="row") for rows in rows_by_file]
    requests = pl.concat([pl.DataFrame(schema=_SCHEMA), *frames]).sort("time")
    return requests if replies else requests.drop("reply")
