"""Validates the drafts that an operation returned, and resolves each one's parents and id."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.registry import MODELS, ArtifactTypes
from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError, StepError, format_choices
from artisan_dagster.core.records import Record
from artisan_dagster.operations.name_matching import match_names
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.phases import ArtifactResult
from artisan_dagster.operations.specs import OutputSpec

Sibling = tuple[str, int]
Parents = tuple[str | Sibling, ...]

_IN_PROGRESS = object()


def check_roles(
    specs: Mapping[str, OutputSpec], outputs: Mapping[str, Any], *, may_be_empty: bool
) -> None:
    """Raise if `outputs` has an undeclared role or lacks a required one."""
    for role in outputs:
        if role not in specs:
            raise InputError(
                f"The output role {str(role)!r} is not declared. {format_choices(role, specs)}"
            )
    for role, spec in specs.items():
        if spec.required and (role not in outputs or not (may_be_empty or len(outputs[role]))):
            raise StepError(
                f"The required output {role!r} is empty. If that is expected, declare it with "
                "OutputSpec(required=False)."
            )


@dataclass(frozen=True)
class LineageRules:
    """An operation's lineage settings, computed once for each step."""

    specs: Mapping[str, OutputSpec]
    step_number: int
    is_creator: bool
    is_paired: bool
    """The input roles are aligned: the records at index `i` of each role form one group."""
    is_grouped: bool
    """Every member of a group is a parent, including those of roles that the spec omits."""
    streams: Mapping[str, str] | None

    @cached_property
    def single_output(self) -> tuple[str, str, str] | None:
        """The input role, output role and output type, if there is one output with one source."""
        if len(self.specs) != 1 or self.streams is not None:
            return None
        ((role, spec),) = self.specs.items()
        sources = (spec.infer_lineage_from or {}).get("inputs", ())
        return (str(sources[0]), role, spec.artifact_type) if len(sources) == 1 else None

    @classmethod
    def from_operation(
        cls, operation: OperationDefinition, step_number: int, streams: Mapping[str, str] | None
    ) -> LineageRules:
        return cls(
            specs=operation.get_output_specs(),
            step_number=step_number,
            is_creator=not operation.is_curator(),
            is_paired=not operation.independent_input_streams,
            is_grouped=operation.group_by is not None,
            streams=streams,
        )


def resolve_single_output(
    rules: LineageRules, inputs: Mapping[str, Sequence[Record]], result: ArtifactResult
) -> dict[str, list[Record]] | None:
    """Fast path for one valid draft from one input. None means that `LineageResolver` is needed."""
    if (
        rules.single_output is None
        or len(inputs) != 1
        or len(result.artifacts) != 1
        or result.lineage
    ):
        return None
    source, role, artifact_type = rules.single_output
    records, drafts = inputs.get(source, ()), result.artifacts.get(role)
    if len(records) != 1 or type(drafts) is not list or len(drafts) != 1:
        return None
    (draft,) = drafts
    if type(draft) is not MODELS.get(artifact_type) or draft.artifact_type != artifact_type:
        return None
    if draft.declared_parents is not None:
        return None
    return {role: [draft.to_record((records[0].artifact_id,), rules.step_number, rehash=True)]}


class LineageResolver:
    """Converts one call's drafts to records.

    `is_known` returns whether an id that is not an input may be a parent. After `resolve_records`,
    `group_indexes` maps each new id to the index of the input group that it descends from, or to
    None unless there is exactly one.
    """

    def __init__(
        self,
        rules: LineageRules,
        inputs: Mapping[str, Sequence[Record]],
        result: ArtifactResult,
        is_known: Callable[[str], bool],
    ) -> None:
        self.rules, self.inputs, self.is_known = rules, inputs, is_known
        self.drafts: dict[str, Sequence[Artifact]] = {}
        self._records: dict[str, list[Any]] = {}
        self._occurrences: dict[str, dict[str, int]] = {}
        for role, drafts in result.artifacts.items():
            role = str(role)
            draft_list = self.drafts[role] = _convert_to_list(role, drafts)
            self._records[role], self._occurrences[role] = [None] * len(draft_list), {}
        check_roles(rules.specs, self.drafts, may_be_empty=not rules.is_creator)
        for role, drafts in self.drafts.items():
            _check_types(role, drafts, rules.specs[role].artifact_type)
        self.mapped_parents = self._read_mappings(result) if result.lineage else {}
        self.group_indexes: dict[str, int | None] = {}
        self._parents = {role: self._resolve_parents(role) for role in self.drafts}

    def resolve_records(self) -> dict[str, list[Record]]:
        """Return the records by role, in the order of the inputs that they descend from."""
        resolved: dict[str, list[Record]] = self._records
        for role, records in resolved.items():
            for index in range(len(records)):
                self._resolve_record(role, index)
        if self.rules.is_creator and max(map(len, self.inputs.values()), default=0) > 1:
            for records in resolved.values():
                for record in records:
                    self._resolve_group_index(record)
            for records in resolved.values():
                if self.rules.streams is None and None not in map(
                    self._resolve_group_index, records
                ):
                    records.sort(key=lambda record: self.group_indexes[record.artifact_id] or 0)
        return resolved

    def _read_mappings(self, result: ArtifactResult) -> dict[tuple[str, str], str]:
        mapped: dict[tuple[str, str], str] = {}
        for role, mappings in (result.lineage or {}).items():
            names = {draft.original_name: None for draft in self.drafts.get(role, ())}
            for mapping in mappings:
                name = mapping.draft_original_name
                if name not in names:
                    raise InputError(
                        f"No draft of {role!r} is named {name!r}. {format_choices(name, names)}"
                    )
                if (
                    mapped.setdefault((role, name), mapping.source_artifact_id)
                    != mapping.source_artifact_id
                ):
                    raise InputError(
                        f"{name!r} is mapped to two parents. Pass parents=[...] to draft()."
                    )
        return mapped

    @cached_property
    def _groups_by_input_id(self) -> dict[str, set[int]]:
        groups: dict[str, set[int]] = {}
        for records in self.inputs.values():
            for index, record in enumerate(records):
                groups.setdefault(record.artifact_id, set()).add(index)
        return groups

    @cached_property
    def _siblings(self) -> dict[int | str, Sibling]:
        siblings: dict[int | str, Sibling] = {}
        for role, drafts in self.drafts.items():
            for index, draft in enumerate(drafts):
                siblings.setdefault(id(draft), (role, index))
                if draft.artifact_id and draft.artifact_id not in self._groups_by_input_id:
                    siblings.setdefault(draft.artifact_id, (role, index))
        return siblings

    def _resolve_declared_parents(self, role: str, draft: Artifact) -> Parents | None:
        declared = draft.declared_parents
        if declared is None and (
            mapped := self.mapped_parents.get((role, draft.original_name or ""))
        ):
            declared = [mapped]
        if declared is None:
            return None
        parents: list[str | Sibling] = []
        for parent in declared:
            parent_id = parent.artifact_id if isinstance(parent, Artifact) else parent
            if isinstance(parent_id, str) and parent_id in self._groups_by_input_id:
                parents.append(parent_id)
            elif sibling := self._siblings.get(id(parent)) or self._siblings.get(str(parent_id)):
                parents.append(sibling)
            elif isinstance(parent_id, str) and self.is_known(parent_id):
                parents.append(parent_id)
            else:
                raise InputError(
                    f"The parent {getattr(parent, 'original_name', parent)!r} of "
                    f"{draft.original_name!r} is neither an input nor a draft of this result."
                )
        return tuple(dict.fromkeys(parents))

    def _list_candidates(self, role: str) -> list[tuple[list[str], Parents]]:
        """Return the names and members of each possible parent group of `role`'s drafts."""
        lineage = self.rules.specs[role].infer_lineage_from or {"inputs": list(self.inputs)}
        if "outputs" in lineage:
            return [
                ([draft.original_name or ""], ((str(source), index),))
                for source in lineage["outputs"]
                for index, draft in enumerate(self.drafts.get(source, ()))
            ]
        source_roles = [source for source in self.inputs if source in lineage["inputs"]]
        if self.rules.streams is not None or not source_roles:
            return [
                (
                    [],
                    tuple(
                        dict.fromkeys((self.rules.streams or {})[source] for source in source_roles)
                    ),
                )
            ]
        if not self.rules.is_paired or len(self.inputs) == 1:
            records = (record for source in source_roles for record in self.inputs[source])
            return [([record.name], (record.artifact_id,)) for record in records]
        columns = [
            self.inputs[source]
            for source in (self.inputs if self.rules.is_grouped else source_roles)
        ]
        return [
            ([record.name for record in group], tuple(dict.fromkeys(r.artifact_id for r in group)))
            for group in zip(*columns, strict=True)
        ]

    def _resolve_parents(self, role: str) -> list[Parents]:
        drafts = self.drafts[role]
        declared = [
            self._resolve_declared_parents(role, draft)
            if self.mapped_parents or draft.declared_parents is not None
            else None
            for draft in drafts
        ]
        if None not in declared:
            return declared  # type: ignore[return-value]
        candidates = self._list_candidates(role)
        if len(candidates) == 1:
            return [candidates[0][1] if parents is None else parents for parents in declared]
        declared_parents = {parent for parents in declared for parent in parents or ()}
        matches = iter(
            match_names(
                [d.original_name or "" for d, p in zip(drafts, declared, strict=True) if p is None],
                [names for names, _ in candidates],
                {
                    index
                    for index, (_, members) in enumerate(candidates)
                    if declared_parents.issuperset(members)
                },
                strict=self.rules.is_creator,
            )
        )
        inferred = (() if match is None else candidates[match][1] for match in matches)
        return [next(inferred) if parents is None else parents for parents in declared]

    def _resolve_record(self, role: str, index: int) -> Record:
        draft, resolved = self.drafts[role][index], self._records[role]
        if resolved[index] is _IN_PROGRESS:
            raise InputError(f"{draft.original_name!r} is its own ancestor. Check parents=.")
        if resolved[index] is None:
            resolved[index] = _IN_PROGRESS
            parents: Any = self._parents[role][index]
            if tuple in map(type, parents):
                parents = tuple(
                    p if isinstance(p, str) else self._resolve_record(*p).artifact_id
                    for p in parents
                )
            rules, occurrences = self.rules, self._occurrences[role]
            record = resolved[index] = draft.to_record(
                parents, rules.step_number, rehash=rules.is_creator
            )
            if rules.streams and parents:
                record.aggregate = parents[0] in rules.streams.values()
            occurrence = occurrences[record.artifact_id] = (
                occurrences.get(record.artifact_id, -1) + 1
            )
            if occurrence:
                set_occurrence(record, occurrence)
        return resolved[index]  # type: ignore[no-any-return]

    def _resolve_group_index(self, record: Record) -> int | None:
        if record.artifact_id not in self.group_indexes:
            by_id = self._records_by_id
            parent_groups = [
                {self._resolve_group_index(by_id[parent])}
                if parent in by_id
                else self._groups_by_input_id[parent]
                for parent in record.parents
                if parent in by_id or parent in self._groups_by_input_id
            ]
            common = (
                min(parent_groups, key=len).intersection(*parent_groups) if parent_groups else set()
            )
            self.group_indexes[record.artifact_id] = common.pop() if len(common) == 1 else None
        return self.group_indexes[record.artifact_id]

    @cached_property
    def _records_by_id(self) -> dict[str, Record]:
        return {
            record.artifact_id: record for records in self._records.values() for record in records
        }


def set_occurrence(record: Record, occurrence: int) -> None:
    """Set `occurrence`, which gives `record` an id distinct from earlier identical records."""
    if occurrence:
        record.occurrence = occurrence
        record.artifact_id = identity.compute_record_id(record)


def _convert_to_list(role: str, drafts: Any) -> Sequence[Artifact]:
    if isinstance(drafts, Artifact):
        raise InputError(f"The output {str(role)!r} must be a list of drafts, even for one.")
    return drafts if isinstance(drafts, list) else list(drafts)


def _check_types(role: str, drafts: Sequence[Any], declared_type: str) -> None:
    for draft in drafts:
        if Artifact not in type(draft).__mro__:  # Pydantic's isinstance is slow.
            raise InputError(f"The output {role!r} holds a {type(draft).__name__}, not a draft.")
        actual_type = draft.artifact_type
        if actual_type != declared_type and (
            declared_type != ArtifactTypes.ANY or actual_type == ArtifactTypes.ANY
        ):
            raise InputError(
                f"The output {role!r} is declared as {declared_type!r}, but {draft.original_name!r} is "
                f"{actual_type!r}."
            )
        if actual_type not in MODELS and draft.is_draft and type(draft) is Artifact:
            raise InputError(
                f"Unknown artifact type {actual_type!r}. {format_choices(actual_type, MODELS)}"
            )
