"""The `dagster_outputs` table, which maps each output of a Dagster run to a step's output."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import polars as pl

from artisan_dagster.store.schemas import SCHEMAS
from artisan_dagster.store.store import Store

_TABLE = "dagster_outputs"


@dataclass(frozen=True, kw_only=True)
class Binding:
    """`output` names an op's output within the Dagster run `run_id`."""

    run_id: str
    output: str
    asset_key: str | None
    partition: str | None
    step_id: str
    role: str


def record_binding(store: Store, binding: Binding) -> None:
    """Record a binding to a published step, unless it is already recorded."""
    row = asdict(binding)
    with store.lock_for_writing():
        if not find_bindings(store, **row):
            row["published_at"] = datetime.now(UTC)
            store.tables[_TABLE].append(pl.DataFrame([row], SCHEMAS[_TABLE]))


def find_bindings(store: Store, **values: str | None) -> dict[str | None, Binding]:
    """Return each partition's newest binding, among those whose columns equal `values`."""
    filters = [pl.col(name).eq_missing(pl.lit(value, pl.String)) for name, value in values.items()]
    matches = store.catalog.read(_TABLE, lambda rows: rows.filter(filters))
    newest = matches.sort("published_at").unique("partition", keep="last").drop("published_at")
    return {row["partition"]: Binding(**row) for row in newest.iter_rows(named=True)}
