"""Segments: groups of fused operations that one worker applies to an item in sequence."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.records import Persistence
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.planning.plan import Intermediates
from artisan_dagster.planning.step import OutputReference, Step

_CONFIG_TYPES = {ArtifactTypes.CONFIG, ArtifactTypes.ANY}


def get_operation(step: Step) -> OperationDefinition:
    assert isinstance(step.operation, OperationDefinition)
    return step.operation


@dataclass(frozen=True)
class Segment:
    """A step, and the per-item steps that are fused after it. An unfused step is a segment too."""

    steps: tuple[Step, ...]
    persistence: Mapping[OutputReference, Persistence]

    @classmethod
    def from_step(cls, step: Step) -> Segment:
        roles, held = step.output_types, () if step.is_table_step else step.held
        return cls(
            (step,),
            {
                step.output(role): Persistence.HELD if role in held else Persistence.STORED
                for role in roles
            },
        )

    @cached_property
    def ports(self) -> dict[OutputReference, str]:
        """The port name of each output. It is unique in the segment and stable across runs."""
        return {
            step.output(role): f"{index}:{role}" if index else role
            for index, step in enumerate(self.steps)
            for role in step.output_types
        }

    @property
    def port_persistence(self) -> dict[str, Persistence]:
        return {port: self.persistence[ref] for ref, port in self.ports.items()}

    def get_source_port(self, step: Step) -> str | None:
        """Return the port that a fused step reads, or None for the first step."""
        return None if step is self.steps[0] else self.ports[step.wired[0]]


def may_create_configs(step: Step) -> bool:
    """Return whether `step` may create configs, whose referenced artifacts must be available."""
    return not _CONFIG_TYPES.isdisjoint(step.output_types.values())


def _is_fusable(step: Step) -> bool:
    operation = get_operation(step)
    execution = operation.execution
    if operation.is_curator() or step.is_table_step or operation.has_single_unit(len(step.inputs)):
        return False
    # Timeouts and retries apply per unit, so they would also affect the other fused steps.
    return not (may_create_configs(step) or execution.timeout_seconds or execution.retries)


def _can_fuse_after(step: Step, head: Step) -> bool:
    def get_fusion_settings(step: Step) -> tuple[object, ...]:
        operation = get_operation(step)
        workers = operation.execution.max_workers
        return step.backend, step.failure_policy, operation.resources, workers, operation.cacheable

    operation = get_operation(step)
    per_item = operation.execution.batch_size == 1 and not any(
        map(operation.get_associated_types, step.inputs)
    )
    return (
        per_item
        and _is_fusable(step)
        and _is_fusable(head)
        and get_fusion_settings(step) == get_fusion_settings(head)
    )


def build_segments(composite: Step, *, fuse: bool = True) -> list[Segment]:
    """Partition a collapsed composite into segments, in topological order."""
    groups: list[list[Step]] = []
    group_by_step_id: dict[str, list[Step]] = {}
    for step in composite.inner:
        has_one_source = sum(map(len, step.inputs.values())) == len(step.wired) == 1
        group = group_by_step_id.get(step.wired[0].step_id) if has_one_source and fuse else None
        if group is None or not _can_fuse_after(step, group[0]):
            groups.append(group := [])
        group.append(step)
        group_by_step_id[step.step_id] = group

    exported = {ref for role, ref in composite.exports.items() if role not in composite.held}
    needed = {
        *composite.exports.values(),
        *(ref for group in groups for ref in group[0].references),
    }

    def get_persistence(step: Step, ref: OutputReference) -> Persistence:
        if (
            ref in exported
            or step.is_table_step
            or composite.intermediates != Intermediates.DISCARD
        ):
            return Persistence.STORED
        is_needed = ref in needed or may_create_configs(step) or get_operation(step).is_curator()
        return Persistence.HELD if is_needed else Persistence.DISCARDED

    return [
        Segment(
            tuple(group),
            {
                ref: get_persistence(step, ref)
                for step in group
                for ref in map(step.output, step.output_types)
            },
        )
        for group in groups
    ]
