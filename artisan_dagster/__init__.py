"""Pipelines over many items, with a cache entry and lineage for each, on Dagster or in a script."""

import lazy_loader

# Exports are lazy, so that importing this package in a worker imports no Dagster, Delta or Polars.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
