"""The Delta store: schemas, commits, recovery, lineage queries, `gc` and `verify`."""
