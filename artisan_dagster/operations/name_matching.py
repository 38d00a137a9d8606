"""Finds a draft's parent among several candidates by name prefix, and rejects ambiguous matches."""

import re
from collections.abc import Collection, Iterator, Sequence

from artisan_dagster.core.errors import StepError, format_names

_SEPARATOR = re.compile(r"[\W_]")
_REMEDY = "Pass parents=[...] to draft()."


def _iter_prefixes(name: str) -> Iterator[str]:
    """Yield `name`, then each of its prefixes that ends at a separator, longest first."""
    yield name
    for separator in reversed(list(_SEPARATOR.finditer(name))):
        yield name[: separator.start()]


def match_names(
    drafts: Sequence[str],
    candidates: Sequence[Sequence[str]],
    claimed: Collection[int],
    strict: bool,
) -> list[int | None]:
    """Return the index of each draft's parent in `candidates`, which have one name per role.

    The longest candidate name that is a prefix of the draft's name matches. There is no match if
    several candidates have that name, or if a shorter prefix is equally likely: its candidate would
    have no child (those in `claimed` already have one), or the remaining suffix is one that the
    operation appends to other names. A draft with no match gets None, or raises if `strict`.
    """
    indexes_by_name: dict[str, set[int]] = {}
    for index, names in enumerate(candidates):
        for name in names:
            indexes_by_name.setdefault(name, set()).add(index)
    prefixes_by_draft = [
        [prefix for prefix in _iter_prefixes(draft) if prefix in indexes_by_name]
        for draft in drafts
    ]
    best_indexes = [
        min(indexes_by_name[prefixes[0]])
        if prefixes and len(indexes_by_name[prefixes[0]]) == 1
        else None
        for prefixes in prefixes_by_draft
    ]
    with_child = {*claimed, *best_indexes}
    suffixes = {
        draft[len(prefixes[0]) :]
        for draft, prefixes in zip(drafts, prefixes_by_draft, strict=True)
        if prefixes
    }

    matches: list[int | None] = []
    for draft, prefixes, best_index in zip(drafts, prefixes_by_draft, best_indexes, strict=True):
        alternatives = [
            s
            for s in prefixes[1:]
            if not indexes_by_name[s] <= with_child or draft[len(s) :] in suffixes
        ]
        if not prefixes:
            problem = f"its name extends none of {format_names(indexes_by_name)}"
        elif best_index is None:
            problem = f"{len(indexes_by_name[prefixes[0]])} candidates are named {prefixes[0]!r}"
        elif alternatives:
            problem = f"it could come from {prefixes[0]!r} or from {alternatives[0]!r}"
        else:
            matches.append(best_index)
            continue
        if strict:
            raise StepError(f"Cannot determine the parent of {draft!r}: {problem}. {_REMEDY}")
        matches.append(None)
    return matches
