"""One interface to the random generators of Python, NumPy and PyTorch. It imports none of them."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from artisan_dagster.core import identity

GLOBAL_MODULES = ("random", "numpy.random", "torch")
"""The modules whose functions draw from a process-wide generator."""

_WORD = 2**32


@dataclass(frozen=True)
class RandomGenerator:
    """Reads, restores and seeds one generator in place. `seed` takes a 128-bit integer."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def adapt_generator(value: Any) -> RandomGenerator | None:
    """Return the interface to `value`, or None if it is not a generator with a state.

    A NumPy `Generator` gives None: its state is in the bit generator that its pickle references.
    """
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return RandomGenerator(value.getstate, value.setstate, value.seed)
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(value, numpy.RandomState):
            return _adapt_random_state(value)
        if isinstance(value, numpy.BitGenerator):
            # Unlike `state`, the pickled state includes the seed sequence that `spawn` uses.
            return RandomGenerator(
                value.__getstate__,
                value.__setstate__,
                lambda seed: value.__setstate__(type(value)(seed).__getstate__()),
            )
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return RandomGenerator(
            lambda: bytes(value.get_state().tolist()),
            lambda state: value.set_state(torch.ByteTensor(list(state))),
            lambda seed: value.manual_seed(seed % _WORD**2),
        )
    return None


def _adapt_random_state(generator: Any) -> RandomGenerator:
    """Adapt a NumPy `RandomState`, or the module `numpy.random`, which has the same methods."""
    algorithm = generator.get_state(legacy=False)["bit_generator"]
    numpy = sys.modules["numpy.random"]

    def seed_generator(seed: int) -> None:
        if algorithm == "MT19937":
            generator.seed([seed // _WORD**index % _WORD for index in range(4)])
        else:
            generator.set_state(getattr(numpy, algorithm)(seed).state)

    return RandomGenerator(
        lambda: generator.get_state(legacy=False), generator.set_state, seed_generator
    )


def get_global_generator(module_name: str) -> RandomGenerator | None:
    """Return the process-wide generator of one of `GLOBAL_MODULES`, if that module is imported."""
    if not (module := sys.modules.get(module_name)):
        return None
    if module_name == "numpy.random":
        return _adapt_random_state(module)
    return adapt_generator(
        module.default_generator if module_name == "torch" else module.seed.__self__
    )


def hash_state(generator: RandomGenerator) -> str:
    """Return a digest of the generator's current state."""
    return identity.compute_digest(
        "random state", identity.encode_canonical_json(_to_json(generator.get_state()))
    )


def _to_json(state: Any) -> Any:
    if isinstance(state, tuple):
        return list(map(_to_json, state))
    if isinstance(state, bytes):
        return state.hex()
    return getattr(state, "state", state)  # A NumPy SeedSequence has one.


def hash_global_states() -> dict[str, str]:
    """Return the state digest of each imported module's process-wide generator."""
    generators = {name: get_global_generator(name) for name in GLOBAL_MODULES}
    return {name: hash_state(generator) for name, generator in generators.items() if generator}
