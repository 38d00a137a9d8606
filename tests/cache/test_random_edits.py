"""After any edits, a rerun has the right outputs, executes only its misses, and matches `plan`.

Set ARTISAN_TEST_EDITS to `SEED:EXAMPLES`, such as 7:100, to try other and more sequences.
"""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from rerun_model import FORMULAS, POISON, ChainStep, Model
from rerun_operations import LoggedScore, LoggedTotal, drain_call_log, snapshot_directory
from sample_operations import build_lower_bound, read_number

from artisan_dagster import Filter, IngestData, PipelineManager, gc, plan, verify

SEED, EXAMPLES = map(int, os.environ.get("ARTISAN_TEST_EDITS", "0:4").split(":"))

SOURCE = """
import os
from rerun_operations import log_calls
from sample_operations import OverItems, draft_item, read_number

class Edited(OverItems):
    name = "edited"
    independent_items = {chain_step.independent}
    amount: int
    parts: int
    directory: str

    def create_drafts(self, items):
        log_calls(self.directory + "/calls", items)
        drafts, amount = [], self.amount  # {chain_step.comment}
        for parent in items:
            name, value = parent.original_name, read_number(parent)
            if value % {poison} == 0 or os.path.exists(self.directory + "/flaky-" + name):
                raise ValueError(name)
            for index in range(self.parts):
                suffix = "_" + str(index) if self.parts > 1 else ""
                drafts.append(draft_item(name + suffix, {chain_step.formula} + index, parents=[parent]))
        return drafts
"""

NAMES, INDEXES = st.sampled_from("abcdef"), st.integers(0, 5)
VALUES = st.sampled_from([1, 2, 3, 5, 8, POISON - 1, POISON])
CHANGES = {
    "amount": st.integers(0, 2),
    "parts": st.integers(1, 2),
    "formula": st.sampled_from(list(FORMULAS)),
    "comment": st.sampled_from(["one", "two"]),
    "batch": st.integers(1, 3),
    "independent": st.booleans(),
}
EDITS = st.one_of(
    st.tuples(st.just("write_file"), NAMES, VALUES),
    st.tuples(st.sampled_from(["remove_file", "move_file_last"]), INDEXES),
    st.tuples(st.just("set_threshold"), st.integers(0, 8)),
    st.tuples(st.sampled_from(["move_step_last", "toggle_step"]), INDEXES),
    *(
        st.tuples(st.just("change_step"), INDEXES, st.just(key), values)
        for key, values in CHANGES.items()
    ),
)


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.store, self.model, self.history = self.directory / "delta", Model(), []
        self.files, self.threshold = {"a": 1, "b": 2, "c": 5}, 3
        self.chain = (ChainStep("x"), ChainStep("y", amount=2, batch=2))

    def teardown(self):
        shutil.rmtree(self.directory)

    def write_file(self, name, value):
        self.files = self.files | {name: value}

    def remove_file(self, index):
        removed = list(self.files)[index % len(self.files)]
        self.files = {k: v for k, v in self.files.items() if k != removed} or self.files

    def move_file_last(self, index):
        name, value = list(self.files.items())[index % len(self.files)]
        self.remove_file(index)
        self.write_file(name, value)

    def set_threshold(self, threshold):
        self.threshold = threshold

    def move_step_last(self, index):
        moved = self.chain[index % len(self.chain)]
        self.chain = (*(chain_step for chain_step in self.chain if chain_step != moved), moved)

    def toggle_step(self, index):
        name = "xyz"[index % 3]
        others = tuple(chain_step for chain_step in self.chain if chain_step.name != name)
        self.chain = (ChainStep(name), *others) if others == self.chain else others or self.chain

    def change_step(self, index, key, value):
        target = self.chain[index % len(self.chain)]
        self.chain = tuple(replace(s, **{key: value}) if s == target else s for s in self.chain)

    @initialize()
    def run_initial_pipeline(self):
        self.check_rerun()

    @rule(edits=st.lists(EDITS, min_size=1, max_size=3), run_gc=st.booleans())
    def apply_edits(self, edits, run_gc):
        self.history.append((self.files, self.chain, self.threshold))
        for method, *arguments in edits:
            getattr(self, method)(*arguments)
        self.check_rerun()
        if run_gc:
            self.collect_garbage()

    @rule(back=INDEXES, run_gc=st.booleans())
    def undo_edits(self, back, run_gc):
        if run_gc:
            self.collect_garbage()
        if self.history:
            self.files, self.chain, self.threshold = self.history[-1 - back % len(self.history)]
        self.check_rerun()

    @rule(name=NAMES, value=VALUES)
    def fail_once(self, name, value):
        self.write_file(name, value)
        (marker := self.directory / f"flaky-{name}").touch()
        self.check_rerun(flaky=[name])
        marker.unlink()
        self.check_rerun()

    def collect_garbage(self):
        preview, applied_report = gc(self.store), gc(self.store, apply=True)
        assert replace(preview, applied=True) == applied_report
        self.model.collect_garbage()
        assert verify(self.store).problems == []

    def run_steps(self, pipeline):
        paths = [self.directory / f"{name}.csv" for name in self.files]
        log_params = {"call_log": f"{self.directory}/calls"}
        yield (last := pipeline.run(IngestData, paths, name="ingest"))
        for chain_step in self.chain:
            exec(SOURCE.format(chain_step=chain_step, poison=POISON), cell := {"__name__": "cell"})
            last = pipeline.run(
                cell["Edited"],
                last.output("data"),
                {
                    "amount": chain_step.amount,
                    "parts": chain_step.parts,
                    "directory": str(self.directory),
                },
                execution={"artifacts_per_unit": chain_step.batch},
                name=chain_step.name,
            )
            yield last
        yield pipeline.run(LoggedScore, last.output("data"), log_params, name="score")
        yield (
            kept := pipeline.run(
                Filter, last.output("data"), build_lower_bound(self.threshold), name="keep"
            )
        )
        yield pipeline.run(LoggedTotal, kept.output("passthrough"), log_params, name="total")

    def run_pipeline(self, store):
        """Return each step's result, its outputs, and the names that its operation was called on."""
        with PipelineManager.create("project", store) as pipeline:
            return [
                (
                    step,
                    list(step.artifacts(*step.output_roles)),
                    drain_call_log(self.directory / "calls"),
                )
                for step in self.run_steps(pipeline)
            ]

    def check_rerun(self, flaky=()):
        for name, value in self.files.items():
            (self.directory / f"{name}.csv").write_text(f"v\n{value}\n")
        before = snapshot_directory(self.directory)
        step_plans = plan(
            lambda pipeline: list(self.run_steps(pipeline)), self.store, name="project"
        )
        assert snapshot_directory(self.directory) == before

        actual = self.run_pipeline(self.store)
        expected = self.model.simulate_run(self.files, self.chain, self.threshold, flaky)
        upstream_is_cached = True
        for (step, outputs, called), model, step_plan in zip(
            actual, expected, step_plans, strict=True
        ):
            values = [a.values["v"] if model.name == "score" else read_number(a) for a in outputs]
            assert [a.original_name for a in outputs] == [item[0] for item in model.outputs]
            assert values == [item[1] for item in model.outputs]
            # Independent items whose shared call fails are called again, one by one.
            executed_names = sorted(set(called)) if model.failed else called
            assert executed_names == sorted(item[0] for item in model.executed), model.name
            assert (step.executed_count, step.failed_count) == (len(executed_names), model.failed)
            assert bool(step.reasons) == bool(executed_names)

            assert (
                step_plan.cached <= step.cached_count and step_plan.will_run <= step.executed_count
            )
            assert not (upstream_is_cached and step_plan.waiting) and step_plan.error is None
            if not step_plan.waiting:
                assert (step_plan.cached, step_plan.will_run) == (
                    step.cached_count,
                    step.executed_count,
                )
                assert (step_plan.total, list(step_plan.reasons)) == (
                    step.total_count,
                    step.reasons,
                )
            upstream_is_cached &= not executed_names

        if not flaky:  # A transient error skips cached items, and an empty store has none.
            fresh = self.run_pipeline(self.directory / "fresh")
            assert _list_ids_and_contents(actual) == _list_ids_and_contents(fresh)
            shutil.rmtree(self.directory / "fresh")


def _list_ids_and_contents(run):
    return [[(a.artifact_id, a.content) for a in outputs] for _, outputs, _ in run]


@pytest.mark.slow
def test_any_sequence_of_edits_reruns_exactly_what_changed():
    limits = settings(
        max_examples=EXAMPLES,
        stateful_step_count=8,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Shrinking would take many minutes.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(SEED)(Project), settings=limits)
