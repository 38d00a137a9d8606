"""Execution backends. Each is a module whose `run(job)` yields batches of unit results."""
