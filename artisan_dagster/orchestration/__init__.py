"""Dagster: ops, graphs, assets, the IO manager, config, sensors and the component."""
