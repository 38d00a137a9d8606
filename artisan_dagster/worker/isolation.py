"""Resets the process before each unit, so that no result depends on the units before it."""

import os
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from artisan_dagster.core import identity
from artisan_dagster.fingerprint.code_hashing import Fingerprint
from artisan_dagster.fingerprint.random_generators import (
    GLOBAL_MODULES,
    RandomGenerator,
    get_global_generator,
    hash_state,
)
from artisan_dagster.worker.os_internals import get_raw_environment
from artisan_dagster.worker.process_settings import apply_settings, read_settings
from artisan_dagster.worker.task import Stage, Task, Unit


class UnitIsolation:
    """Resets the working directory, environment, umask, settings and random generators.

    `code` has the `inspect_operation` result for each stage of `task`.
    """

    def __init__(self, task: Task, code: Sequence[Fingerprint]) -> None:
        self._task, self._settings = task, {}
        self._generators: dict[str, list[tuple[RandomGenerator, str]]] = {}
        for stage, stage_code in zip(task.stages, code, strict=True):
            self._settings[stage.step_id] = pickle.loads(stage.settings)
            self._generators[stage.step_id] = [(g, hash_state(g)) for g in stage_code.generators]
            for name in task.random_states:  # NumPy imports `random` lazily, too late to be seeded.
                if name.partition(".")[0] in stage_code.libraries:
                    import_module(name)
        self._global_generators: dict[str, RandomGenerator] = {}
        self._fallback_state = os.urandom(16).hex()
        self._environment: dict[bytes, bytes] = {}
        self._umask = os.umask(0o077)  # It can only be read by setting it.
        os.umask(self._umask)

    def _get_global_generators(self) -> dict[str, RandomGenerator]:
        for name in GLOBAL_MODULES:  # A unit may have imported one.
            if name not in self._global_generators and (generator := get_global_generator(name)):
                self._global_generators[name] = generator
        return self._global_generators

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Restore the process, which may be the caller's, when a chunk of units ends."""
        generators = [generator for pairs in self._generators.values() for generator, _ in pairs]
        generators += self._get_global_generators().values()
        states = [generator.get_state() for generator in generators]
        settings, self._environment = read_settings(), dict(get_raw_environment())
        try:
            yield
        finally:
            self._reset_process()
            apply_settings(settings)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def prepare_unit(self, stage: Stage, unit: Unit) -> None:
        """Reset the process, and seed every generator from the stage and the unit's inputs."""
        self._reset_process()
        apply_settings(self._settings[stage.step_id])
        input_ids = [record.artifact_id for records in unit.inputs.values() for record in records]
        for generator, state in self._generators[stage.step_id]:
            generator.seed(int(identity.compute_digest("stream", state, stage.seed, input_ids), 16))
        # These are usually unseeded, so a retry must draw different numbers.
        for name, generator in self._get_global_generators().items():
            state = self._task.random_states.get(name, self._fallback_state)
            seed = identity.compute_digest("stream", state, stage.seed, input_ids, unit.attempt)
            generator.seed(int(seed, 16))

    def _reset_process(self) -> None:
        os.chdir(self._task.cwd)
        os.umask(self._umask)
        if get_raw_environment() != self._environment:
            for name in get_raw_environment().keys() - self._environment.keys():
                del os.environb[name]
            os.environb.update(self._environment)
            time.tzset()
