"""Seeded random composites: nesting, branches, filters, aggregates, merges, joins and failures.

Each has the input role `data`, the data outputs `first` and `second`, and the output `metrics`.
"""

import random
from enum import StrEnum

from sample_operations import Add, AddIndependently, Join, Score, Split, Total, build_lower_bound

from artisan_dagster import CompositeDefinition, Filter, InputSpec, Merge, OutputSpec

ITEMS = {"a": 1, "b": 2, "c": 3, "d": 3, "e": 5}
"""Input values in the range from which the random failures and thresholds are drawn."""

_KINDS = ("add", "add", "add", "split", "filter", "filter", "total", "merge", "join", "nested")


def build_random_composite(seed):
    """Return the composite class `random_<seed>`. Its wiring is deterministic in `seed`."""
    return _build_composite(f"random_{seed}", depth=0)


def _build_composite(label, depth):
    class RandomComposite(CompositeDefinition):
        name = label

        class InputRole(StrEnum):
            data = "data"

        class OutputRole(StrEnum):
            first = "first"
            second = "second"
            metrics = "metrics"

        inputs = {"data": InputSpec(artifact_type="data")}
        outputs = {
            "first": OutputSpec(artifact_type="data"),
            "second": OutputSpec(artifact_type="data"),
            "metrics": OutputSpec(artifact_type="metric"),
        }

        def compose(self, ctx):
            _RandomWiring(ctx, label, depth).compose()

    return RandomComposite


class _RandomWiring:
    def __init__(self, ctx, label, depth):
        self.ctx, self.label, self.depth = ctx, label, depth
        self.rng = random.Random(label)
        self.streams = [ctx.input("data")]

    def compose(self):
        kinds = _KINDS[:-1] if self.depth == 2 else _KINDS
        for _ in range(self.rng.randint(1, 2) if self.depth else self.rng.randint(3, 5)):
            add_step = getattr(self, f"run_{self.rng.choice(kinds)}")
            self.streams.append(add_step(self.choose_stream()))
        self.ctx.output("first", self.streams[-1])
        self.ctx.output("second", self.rng.choice(self.streams[1:]))
        self.ctx.output("metrics", self.run_score(self.choose_stream(), "v"))

    def choose_stream(self):
        return self.streams[-1] if self.rng.random() < 0.6 else self.rng.choice(self.streams)

    def choose_failing_values(self):
        return self.rng.sample(range(1, 9), 2) if self.rng.random() < 0.3 else []

    def run_score(self, data, key):
        params = {"key": key, "fail_on": self.choose_failing_values()}
        return self.ctx.run(Score, {"data": data}, params).output("metrics")

    def run_add(self, data):
        rng = self.rng
        return self.ctx.run(
            rng.choice([Add, AddIndependently]),
            {"data": data},
            {"amount": rng.randint(0, 2), "fail_on": self.choose_failing_values()},
            execution={"artifacts_per_unit": rng.choice([1, 1, 1, 2])},
        ).output("data")

    def run_split(self, data):
        return self.ctx.run(Split, {"data": data}).output("data")

    def run_total(self, data):
        return self.ctx.run(Total, {"data": data}).output("data")

    def run_filter(self, data):
        key = f"{self.label}_{len(self.streams)}"
        transform = self.rng.choice([lambda stream: stream, self.run_add, self.run_split])
        self.run_score(transform(data), key)
        params = build_lower_bound(self.rng.choice([0, 1, 2, 3, 20]), key, aggregate="max")
        return self.ctx.run(Filter, {"passthrough": data}, params).output("passthrough")

    def run_merge(self, data):
        return self.ctx.run(Merge, [self.run_add(self.choose_stream()), data]).output("merged")

    def run_join(self, data):
        left = data if self.rng.random() < 0.5 else self.run_add(data)
        right = self.rng.choice([self.run_add, self.run_split, self.run_filter])(data)
        return self.ctx.run(Join, {"left": left, "right": right}).output("data")

    def run_nested(self, data):
        inner = _build_composite(f"{self.label}_{len(self.streams)}", self.depth + 1)
        return self.ctx.run(inner, {"data": data}).output(self.rng.choice(["first", "second"]))
