"""Runs units and writes result logs. It imports neither Dagster, Delta nor Polars."""
