"""Sensors and schedules, one tick at a time."""

from datetime import UTC, datetime
from functools import partial

import dagster as dg
import pytest
from dagster_samples import screen
from sample_operations import Add

from artisan_dagster import (
    IngestData,
    InputError,
    build_definitions,
    build_file_sensor,
    build_schedule,
    build_step_sensor,
)


class SensorDriver:
    def __init__(self, sensor, definitions=None, instance=None):
        self.sensor, self.cursor, self.run_keys = sensor, None, set()
        self.options = {"definitions": definitions, "instance_ref": instance and instance.get_ref()}

    def __call__(self):
        context = dg.build_sensor_context(cursor=self.cursor, **self.options)
        self.last = self.sensor.evaluate_tick(context)
        self.cursor = self.last.cursor
        new = [r for r in self.last.run_requests if r.run_key not in self.run_keys]
        self.run_keys.update(request.run_key for request in new)
        return len(new)

    def run_ticks(self, count):
        return [self() for _ in range(count)]


def test_a_sensor_launches_once_for_each_stable_state(items, write_items):
    tick = SensorDriver(build_file_sensor(partial(screen, directory=items), settle_seconds=0))
    assert tick.run_ticks(3) == [0, 1, 0]
    for growing in (4, 44, 444):
        write_items(d=growing)
        assert tick() == 0
    assert tick.run_ticks(2) == [1, 0]
    (items / "d.csv").unlink()
    assert tick.run_ticks(3) == [0, 1, 0]
    write_items(**{f"i{n}": n for n in range(2000)})
    assert tick.run_ticks(2) == [0, 1]
    assert len(tick.cursor) < 100


def test_a_sensor_waits_until_files_exist_and_are_stable(tmp_path, write_items):
    tick = SensorDriver(build_file_sensor("screen", tmp_path / "items", settle_seconds=60))
    assert tick() == 0 and "does not exist" in tick.last.skip_message
    write_items(a=1)
    assert tick.run_ticks(3) == [0, 0, 0] and "settle_seconds=60" in tick.last.skip_message
    with pytest.raises(InputError, match="nothing to watch"):
        build_file_sensor("screen")


def test_a_store_inside_the_watched_directory_launches_nothing(items, tmp_path, new_pipeline):
    tick = SensorDriver(build_file_sensor("screen", tmp_path, settle_seconds=0))
    assert tick.run_ticks(2) == [0, 1]
    screen(new_pipeline(), items)
    assert tick.run_ticks(2) == [0, 0]


@pytest.mark.parametrize("pattern", ["**/*.csv", "**/batch_{partition}/**/*.csv"])
def test_a_recursive_pattern_terminates_at_symlink_cycles(pattern, tmp_path, instance, delta_root):
    (batch := tmp_path / "inbox" / "lab" / "batch_a").mkdir(parents=True)
    (batch / "1.csv").write_text("v\n1\n")
    partitions = dg.StaticPartitionsDefinition(["a"]) if "{partition}" in pattern else None
    pipeline = partial(screen, directory=tmp_path / "inbox" / pattern)
    definitions = build_definitions(pipeline, delta_root=delta_root, partitions_def=partitions)
    sensor = build_file_sensor(pipeline, partitions_def=partitions, settle_seconds=0)
    tick = SensorDriver(sensor, definitions, instance)
    assert tick.run_ticks(2) == [0, 1]

    # With two cycles, `glob.glob` would visit an exponential number of paths.
    (batch / "to_self").symlink_to(batch)
    (batch / "to_inbox").symlink_to(tmp_path / "inbox")
    assert tick.run_ticks(2) == [0, 0]
    (batch / "2.csv").write_text("v\n2\n")
    assert tick.run_ticks(2) == [0, 1]
    assert tick.last.run_requests[0].partition_key == ("a" if partitions else None)


def test_each_new_batch_becomes_a_partition(tmp_path, instance, delta_root):
    def batch(pipeline):
        pipeline.run(IngestData, [tmp_path / "inbox" / "batch_{partition}" / "*.csv"])

    def write_batch(key):
        (directory := tmp_path / "inbox" / f"batch_{key}").mkdir(parents=True)
        (directory / f"{key}.csv").write_text("v\n1\n")

    batches = dg.DynamicPartitionsDefinition(name="batches")
    definitions = build_definitions(batch, delta_root=delta_root, partitions_def=batches)
    sensor = build_file_sensor(batch, partitions_def=batches, settle_seconds=0)
    tick = SensorDriver(sensor, definitions, instance)
    for key in ("7", "x[1]"):
        write_batch(key)
        assert tick.run_ticks(2) == [0, 1]
        assert tick.last.run_requests[0].partition_key == key
        assert tick.last.dynamic_partitions_requests[0].partition_keys == [key]
        instance.add_dynamic_partitions("batches", [key])
        result = definitions.resolve_job_def("batch").execute_in_process(
            partition_key=key, instance=instance
        )
        (artifact,) = result.asset_value(["batch", "ingest_data", "data"]).artifacts
        assert artifact.original_name == key
    assert tick() == 0
    assert len(tick.cursor) == len("7x[1]") + 2 * 22 + 1


def test_a_step_sensor_launches_when_another_stores_outputs_change(
    delta_root, new_pipeline, ingest
):
    tick = SensorDriver(build_step_sensor("follow_up", delta_root, "add"))
    launches = [tick()]
    for amount in (1, 1, 2, 1):
        pipeline = new_pipeline()
        pipeline.run(Add, ingest(pipeline), {"amount": amount})
        launches.append(tick() + tick())
    assert launches == [0, 1, 0, 1, 1]


def test_a_schedule_launches_the_last_complete_day(items, delta_root):
    days, pipeline = dg.DailyPartitionsDefinition("2026-01-01"), partial(screen, directory=items)
    definitions = build_definitions(pipeline, delta_root=delta_root, partitions_def=days)
    context = dg.build_schedule_context(
        scheduled_execution_time=datetime(2026, 3, 2, 6, tzinfo=UTC),
        repository_def=definitions.get_repository_def(),
    )
    ticked = build_schedule(pipeline, "0 6 * * *", partitions_def=days).evaluate_tick(context)
    assert [request.partition_key for request in ticked.run_requests] == ["2026-03-01"]
