"""The artifact classes and their registry."""

from artisan_dagster.artifacts.shard_cache import ShardCache

recent_shards = ShardCache()
"""The cache that `RowsArtifact.read` consults. It is empty while no step or export is running."""
