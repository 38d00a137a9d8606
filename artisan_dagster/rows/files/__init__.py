"""Reads, writes and samples row files: JSON Lines, JSON, CSV, TSV and Parquet."""
