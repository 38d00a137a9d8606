"""A reference model of a run's outputs and executed items. It does not import the package.

An item is `(name, value, parent)`. The pipeline is: ingest, a chain of steps, score, keep, total.
"""

from dataclasses import dataclass, field

POISON = 13
"""A step of the chain fails on every item whose value is a multiple of this."""

FORMULAS = {
    "value + amount": lambda value, amount: value + amount,
    "amount + value": lambda value, amount: amount + value,
    "value * 2 + amount": lambda value, amount: value * 2 + amount,
}


@dataclass(frozen=True)
class ChainStep:
    """One step of the chain. Its `comment` and `batch` are not in its `key_spec`."""

    name: str
    formula: str = "value + amount"
    comment: str = ""
    amount: int = 1
    parts: int = 1
    batch: int = 1
    independent: bool = False

    @property
    def key_spec(self):
        return self.formula, self.amount, self.parts, self.independent

    def make_outputs(self, item):
        value = FORMULAS[self.formula](item[1], self.amount)
        suffixes = [f"_{part}" for part in range(self.parts)] if self.parts > 1 else [""]
        return [(item[0] + suffix, value + index, item) for index, suffix in enumerate(suffixes)]


@dataclass
class ExpectedStep:
    name: str
    inputs: list
    outputs: list
    key_spec: object = None
    executed: list = field(default_factory=list)
    failed: int = 0

    @property
    def has_outputs(self):
        return self.failed < len(self.inputs) or self.name == "ingest"


class Model:
    def __init__(self):
        self.cache, self.contents, self.runs = {}, set(), []

    def simulate_run(self, files, chain, threshold, flaky=()):
        items = [(name, value, None) for name, value in files.items()]
        steps = [ExpectedStep("ingest", [], items)]
        self.contents |= _get_contents(items)
        for chain_step in chain:
            size = 1 if chain_step.independent else chain_step.batch
            units = [items[index : index + size] for index in range(0, len(items), size)]

            def execute_unit(unit, chain_step=chain_step):
                if not any(value % POISON == 0 or name in flaky for name, value, _ in unit):
                    return [outputs for item in unit for outputs in chain_step.make_outputs(item)]

            steps.append(
                self._run_creator(chain_step.name, chain_step.key_spec, units, execute_unit)
            )
            items = steps[-1].outputs
        single_item_units = [[item] for item in items]
        steps.append(self._run_creator("score", "score", single_item_units, _score_unit))
        kept = [item for item in items if item[1] > threshold]
        steps.append(ExpectedStep("keep", items, kept))
        steps.append(self._run_creator("total", "total", [kept] if kept else [], _sum_unit))
        self.runs.append(steps)
        return steps

    def _run_creator(self, name, key_spec, units, execute_unit):
        step = ExpectedStep(name, [item for unit in units for item in unit], [], key_spec)
        stored = set(self.contents)
        for unit in units:
            outputs = self.cache.get((key_spec, *unit))
            if outputs is None or not _get_contents(outputs) <= stored:
                step.executed += unit
                if (outputs := execute_unit(unit)) is None:
                    step.failed += len(unit)
                    continue
                self.cache[key_spec, *unit] = outputs
            step.outputs += outputs
        self.contents |= _get_contents(step.outputs)
        return step

    def collect_garbage(self):
        """Keep ingests, the latest run, and each step's newest outputs since a run with no failure."""
        successful_indexes = [
            index for index, run in enumerate(self.runs) if not any(s.failed for s in run)
        ]
        since = self.runs[successful_indexes[-1] if successful_indexes else 0 :]
        newest = {step.name: step for run in since for step in run if step.has_outputs}
        kept = [item for s in (*self.runs[-1], *newest.values()) for item in s.inputs + s.outputs]
        stopped = {step.key_spec for step in self.runs[-1] if step.failed and not step.has_outputs}
        kept += [
            item for key, outputs in self.cache.items() if key[0] in stopped for item in outputs
        ]
        kept += [item for ingest, *_ in self.runs for item in ingest.outputs]
        self.contents &= _get_contents(kept)


def _get_contents(items):
    """Equal bytes are stored once, so they are kept or evicted together."""
    return {(name.endswith("_score"), value) for name, value, _ in items}


def _score_unit(unit):
    return [(f"{item[0]}_score", item[1], item) for item in unit]


def _sum_unit(unit):
    return [("total", sum(value for _, value, _ in unit), tuple(unit))]
