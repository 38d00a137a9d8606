"""Benchmarks of this package against peer libraries. See `docs/performance.md` for the method."""
