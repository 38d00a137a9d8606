"""All uses of undocumented Dagster attributes, which may change in any release."""

import dagster as dg


def get_op_path(context: dg.OpExecutionContext) -> str:
    """Return the op's alias, prefixed by those of its enclosing graphs: `outer.inner.op`.

    Two aliases of a generator must not share a cache key, and the public API exposes only the
    name of the op's definition.
    """
    return str(context.op_handle)


def is_partial_resource(value: object, resource_class: type) -> bool:
    """Return whether `value` is a result of `resource_class.configure_at_launch`."""
    return getattr(value, "resource_cls", None) is resource_class


def get_env_var_name(variable: dg.EnvVar) -> str:
    return variable.env_var_name


def get_boundary_partition_keys(partitions: dg.PartitionsDefinition[str]) -> list[str | None]:
    """Return the first and last key, without listing every time window as the public API does."""
    return [partitions.get_first_partition_key(), partitions.get_last_partition_key()]
