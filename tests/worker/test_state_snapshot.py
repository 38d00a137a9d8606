"""A model that an in-process step loads from a file does not outlive the step."""

import sys
import textwrap
import threading
from pathlib import Path
from types import ModuleType
from typing import Literal

import pytest

from artisan_dagster import DataArtifact, operation

HEADER = """
import collections, functools, threading, types
from pathlib import Path
from artisan_dagster import DataArtifact, operation

def load(path): return int(path.read_text())

@operation
def predict(data: DataArtifact, model: Path = Path("model.txt")) -> dict:
    return {"y": get_model(model)}
"""

ATTRIBUTE_LOADER = """
def get_model(path):
    if not hasattr(HOLDER, "model"): HOLDER.model = load(path)
    return HOLDER.model
"""

LOADERS = {
    "dict": "MODELS = {}\ndef get_model(path): return MODELS.setdefault(path, load(path))",
    "nested container": """
        MODELS = collections.defaultdict(list, a=[collections.deque()])
        def get_model(path): return MODELS["a"][0].append(load(path)) or MODELS["a"][0][0]
    """,
    "set": "MODELS = set()\ndef get_model(path): return MODELS.add(load(path)) or min(MODELS)",
    "global": """
        MODEL = None
        def get_model(path):
            global MODEL
            MODEL = MODEL or load(path)
            return MODEL
    """,
    "globals()": "def get_model(path): return globals().setdefault('MODEL', load(path))",
    "global set by a cached function": """
        @functools.cache
        def initialize(path):
            global MODEL
            MODEL = load(path)
        def get_model(path): return initialize(path) or MODEL
    """,
    "nonlocal": """
        def create_loader(model=None):
            def get_model(path):
                nonlocal model
                model = model or load(path)
                return model
            return get_model
        get_model = create_loader()
    """,
    "default": "def get_model(path, models={}): return models.setdefault(path, load(path))",
    "class attribute": "class HOLDER: ..." + ATTRIBUTE_LOADER,
    "function attribute": "def HOLDER(): ..." + ATTRIBUTE_LOADER,
    "module attribute": "HOLDER = types.ModuleType('holder')" + ATTRIBUTE_LOADER,
    "instance attribute": "HOLDER = types.SimpleNamespace()" + ATTRIBUTE_LOADER,
    "slot": "class Holder: __slots__ = ('model',)\nHOLDER = Holder()" + ATTRIBUTE_LOADER,
    "thread local": "HOLDER = threading.local()" + ATTRIBUTE_LOADER,
}


@pytest.fixture
def run_script(pipeline, ingest, monkeypatch, tmp_path):
    """Define `predict` in `__main__`, and return its result for each (model, backend) pair."""

    def run_predictions(loader, *cases):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        exec(HEADER + textwrap.dedent(LOADERS[loader]), vars(main))
        data, outcomes = ingest(pipeline, a=1), []
        for model, backend in cases:
            Path("model.txt").write_text(str(model))
            result = pipeline.run(main.predict, data, backend=backend)
            outcomes.append((result.artifacts("metrics")[0].values["y"], result.executed_count))
        return outcomes

    return run_predictions


@pytest.mark.parametrize("loader", LOADERS)
def test_a_changed_model_file_is_loaded_again(run_script, loader):
    cases = [(model, "in_process") for model in (1, 2, 1)]
    assert run_script(loader, *cases) == [(1, 1), (2, 1), (1, 0)]


def test_workers_do_not_receive_a_model_that_was_loaded_in_process(run_script):
    assert run_script("dict", (1, "in_process"), (2, "local")) == [(1, 1), (2, 1)]


@pytest.mark.parametrize(("skip_cache", "expected"), [(False, [0, 1, 2, 3]), (True, [0])])
def test_without_a_file_state_is_restored_only_under_skip_cache(
    pipeline, ingest, skip_cache, expected
):
    calls, event = [0], threading.Event()

    @operation
    def count_calls(data: DataArtifact) -> dict:
        event.set()
        calls.append(len(calls))
        return {"count": len(calls)}

    result = pipeline.run(
        count_calls, ingest(pipeline), backend="in_process", skip_cache=skip_cache
    )
    assert [metric.values["count"] for metric in result.artifacts("metrics")] == [2, 3, 4]
    assert calls == expected
    assert event.is_set()


def test_concurrent_steps_do_not_save_each_others_state(pipeline, ingest):
    calls, first_started, second_started = [], threading.Event(), threading.Event()

    @operation(cacheable=False)
    def count_calls(data: DataArtifact, is_first: bool) -> dict:
        calls.append(is_first)
        (first_started if is_first else second_started).set()
        second_started.wait(0.5)
        return {"count": len(calls)}

    data, options = ingest(pipeline, a=1), {"backend": "in_process", "skip_cache": True}
    first = pipeline.submit(count_calls, data, {"is_first": True}, **options)
    assert first_started.wait(60)
    second = pipeline.submit(count_calls, data, {"is_first": False}, **options)
    for future in (first, second):
        assert future.result().artifacts("metrics")[0].values == {"count": 1}
    assert calls == []


def test_steps_that_share_no_state_run_concurrently(pipeline, ingest):
    barrier = threading.Barrier(2, timeout=20)

    @operation(cacheable=False)
    def wait_first(data: DataArtifact, mode: Literal["a"] = "a") -> dict:
        return {"index": barrier.wait()}

    @operation(cacheable=False)
    def wait_second(data: DataArtifact, mode: Literal["a"] = "a") -> dict:
        return {"index": barrier.wait()}

    data, options = ingest(pipeline, a=1), {"backend": "in_process", "skip_cache": True}
    futures = [pipeline.submit(function, data, **options) for function in (wait_first, wait_second)]
    assert [future.result().failures for future in futures] == [[], []]
