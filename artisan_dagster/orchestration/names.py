"""Converts arbitrary pipeline, step and role names to names that Dagster accepts."""

import keyword
import re
from collections.abc import Callable, Iterable
from itertools import count

import dagster as dg

IO_MANAGER_KEY = "artisan_io_manager"

_RESERVED = {
    *keyword.kwlist,
    *("context", "conf", "config", "meta", "input", "output", "type"),
    *("arg_dict", "input_arg_dict", "output_arg_dict", "dict", "int", "str", "float", "bool"),
}


def to_identifier(name: str) -> str:
    """Return a valid op, job, input or output name. A reserved name gets a trailing underscore."""
    name = re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])", "_", name)
    return f"{name}_" if name in _RESERVED else name


def to_key_part(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)


def format_asset_key(key: dg.AssetKey) -> str:
    """Format an asset key as it is stored in a binding."""
    return "/".join(key.path)


def assign_unique_names(
    names: Iterable[str], convert: Callable[[str], str] = to_identifier
) -> dict[str, str]:
    """Map each name to `convert(name)`, with a numeric suffix on collisions."""
    assigned: dict[str, str] = {}
    for name in dict.fromkeys(names):
        candidates = (convert(name) + (f"_{n}" if n > 1 else "") for n in count(1))
        assigned[name] = next(new for new in candidates if new not in assigned.values())
    return assigned


def build_asset_keys(pipeline: str, step_key: str, roles: Iterable[str]) -> dict[str, dg.AssetKey]:
    """Return the asset key of each role of a step."""
    prefix = [to_key_part(pipeline), to_key_part(step_key)]
    return {
        role: dg.AssetKey([*prefix, part])
        for role, part in assign_unique_names(roles, to_key_part).items()
    }
