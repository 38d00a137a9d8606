"""Fails when a Dagster release changes a non-public attribute that `dagster_internals` uses."""

import dagster as dg

from artisan_dagster import ModelEndpoints, SlurmCluster
from artisan_dagster.orchestration import dagster_internals


def test_op_path_joins_the_aliases_of_the_graphs_and_the_op():
    paths = []

    @dg.op
    def record_path(context):
        paths.append(dagster_internals.get_op_path(context))

    @dg.graph
    def inner_graph():
        record_path.alias("leaf")()

    @dg.job
    def outer_job():
        record_path()
        inner_graph.alias("branch")()

    outer_job.execute_in_process()
    assert sorted(paths) == ["branch.leaf", "record_path"]


def test_a_partial_resource_is_recognized_by_its_class():
    resource = ModelEndpoints.configure_at_launch()
    assert dagster_internals.is_partial_resource(resource, ModelEndpoints)
    assert not dagster_internals.is_partial_resource(resource, SlurmCluster)
    assert not dagster_internals.is_partial_resource(ModelEndpoints(), ModelEndpoints)


def test_env_var_name_is_read_without_resolving_the_variable():
    assert dagster_internals.get_env_var_name(dg.EnvVar("UNSET_VARIABLE")) == "UNSET_VARIABLE"


def test_boundary_partition_keys_are_the_first_and_last():
    days = dg.DailyPartitionsDefinition("2026-01-01", "2026-01-04")
    assert dagster_internals.get_boundary_partition_keys(days) == ["2026-01-01", "2026-01-03"]
