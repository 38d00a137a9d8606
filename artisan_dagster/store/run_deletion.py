"""`delete_runs`: marks runs as deleted, and removes the content that only they need."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl

from artisan_dagster.core.errors import InputError, format_names
from artisan_dagster.storage import leases
from artisan_dagster.store import eviction
from artisan_dagster.store.eviction import subtract_objects, sum_sizes
from artisan_dagster.store.history import DELETED
from artisan_dagster.store.inventory import Inventory, list_files_directories
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.recomputability import Reason
from artisan_dagster.store.retention import Retention
from artisan_dagster.store.run_view import match_run_id, open_store
from artisan_dagster.store.schemas import SCHEMAS
from artisan_dagster.store.sharing import open_peers
from artisan_dagster.store.step_artifacts import concat_ids
from artisan_dagster.store.store import Store


@dataclass(frozen=True)
class DeletionReport:
    """What `delete_runs` removed, or would remove. Sizes are before compression.

    `irreplaceable_bytes` is the part of `content_bytes` that cannot be recomputed. `spared_bytes`
    is the runs' content that stays, because `dependent_runs`, a live or killed step, or another
    store needs it. `deferred` means that a running step has outputs which nothing refers to yet,
    so no content was removed; the next `gc` removes that of the deleted runs.
    """

    applied: bool
    runs: tuple[str, ...]
    artifacts: int
    content_bytes: int
    irreplaceable_bytes: int
    spared_bytes: int
    dependent_runs: tuple[str, ...]
    deferred: bool


def delete_runs(
    delta_root: StrPath,
    runs: str | Iterable[str] = (),
    *,
    unrecorded: bool = False,
    apply: bool = False,
) -> DeletionReport:
    """Preview, or with `apply` carry out, the deletion of runs and of the content only they need.

    Unlike `gc`, this removes content that cannot be recomputed. Each of `runs` is a run's id or one
    end of it. `unrecorded` also removes the outputs that no recorded step lists, such as those of
    a killed step. Lineage and metrics stay. A live run raises InputError, and nothing is deleted.

    Example:
        print(delete_runs("runs/delta", run_id).irreplaceable_bytes)
        delete_runs("runs/delta", run_id, apply=True)
    """
    names = [runs] if isinstance(runs, str) else list(runs)
    if not (names or unrecorded):
        raise InputError("Name at least one run to delete, or set unrecorded (--unrecorded).")
    store = open_store(delta_root)
    if apply and unrecorded:  # Otherwise the next run would recover a killed step's results.
        store.recover_staged_results()
    with open_peers(store, lock=apply) as peers:
        live = leases.read_live_keys(store.layout.staging)
        run_ids = _resolve_run_ids(store, names, live)
        already_deleted = store.history.get_deleted_run_ids()
        inventory = Inventory(store, list_files_directories(store))
        retention = Retention(store, live, already_deleted | set(run_ids))
        index = retention.index

        steps = index.add_upstream_steps(s for s in index.steps.values() if s.run_id in run_ids)
        irreplaceable = retention.find_irreplaceable(steps)
        released_ids = retention.add_references(index.get_used_ids(steps))
        unrecorded_ids = retention.find_unrecorded(inventory.artifact_ids)
        needed_ids = [index.get_used_ids(retention.needed_steps), retention.get_live_ids()]
        if unrecorded:
            released_ids = concat_ids([released_ids, unrecorded_ids])
            irreplaceable[Reason.UNRECORDED] = unrecorded_ids
        else:
            needed_ids.append(unrecorded_ids)
        released = inventory.get_needed_objects(released_ids)
        needed = inventory.get_needed_objects(retention.add_references(concat_ids(needed_ids)))
        removed = subtract_objects(released, needed)
        removed = subtract_objects(removed, eviction.find_shared_objects(inventory, removed, peers))
        spared = subtract_objects(released, removed)
        if deferred := leases.EVERYTHING in live:
            removed = removed.clear()
        recomputable = subtract_objects(
            removed, inventory.get_needed_objects(concat_ids(irreplaceable.values()))
        )
        report = DeletionReport(
            applied=apply,
            runs=tuple(run_ids),
            artifacts=inventory.count_artifacts(removed),
            content_bytes=sum_sizes(removed),
            irreplaceable_bytes=sum_sizes(removed) - sum_sizes(recomputable),
            spared_bytes=sum_sizes(spared),
            dependent_runs=tuple(retention.find_dependent_runs(inventory.get_artifact_ids(spared))),
            deferred=deferred,
        )
        if apply:
            # This append is the commit point. If the rest is interrupted, `gc` completes it.
            _mark_deleted(store, [run_id for run_id in run_ids if run_id not in already_deleted])
            eviction.evict_objects(store, inventory, removed)
    return report


def _resolve_run_ids(store: Store, names: list[str], live: set[str]) -> list[str]:
    """Return the full ids. `latest` is refused: repeating the call would delete another run."""
    runs = store.history.list_runs(include_deleted=True)
    run_ids: dict[str, None] = {}
    for name in names:
        is_id = name in runs["pipeline_run_id"] or name in live
        if not is_id and (name in ("", "latest") or name in runs["pipeline"]):
            raise InputError(
                f"{name!r} is not a run id. Name each run to delete by its id, or by one end of "
                "it; `artisan runs` lists them."
            )
        run_ids[name if is_id else match_run_id(runs, name)] = None
    if live_ids := [run_id for run_id in run_ids if run_id in live]:
        raise InputError(
            f"Cannot delete the live run {format_names(live_ids)}. Finalize or stop it first. Nothing "
            "was deleted."
        )
    return list(run_ids)


def _mark_deleted(store: Store, run_ids: list[str]) -> None:
    runs = store.history.list_runs().filter(pl.col("pipeline_run_id").is_in(run_ids))
    # The row must be the run's newest, even if another machine's clock wrote the earlier ones.
    latest = store.catalog.read("runs", lambda rows: rows.filter(pl.col("run_id").is_in(run_ids)))
    times = [datetime.now(UTC), *runs["ended_at"], *latest["finished_at"]]
    deleted_at = max(times) + datetime.resolution
    rows = [
        (run_id, pipeline, DELETED, deleted_at)
        for run_id, pipeline in runs.select("pipeline_run_id", "pipeline").rows()
    ]
    store.tables["runs"].append(pl.DataFrame(rows, SCHEMAS["runs"], orient="row"))
