"""Finds the inputs that a step needs but the user did not wire, such as Filter's metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.records import StepRecord
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.planning.step import OutputReference, Step

Port = tuple[str, str]
"""A step's id and one of its output roles."""


@dataclass(frozen=True)
class Node:
    """An operation's step in a `StepGraph`.

    `created_types` maps each output role that creates artifacts to their type. `passthrough_roles`
    are the output roles that may pass inputs through.
    """

    step_id: str
    number: int
    wired: tuple[Port, ...]
    created_types: Mapping[str, str]
    passthrough_roles: frozenset[str]

    @classmethod
    def from_record(cls, record: StepRecord) -> Node:
        """Build the node of a step that has already run."""
        wired = tuple((stream.step_id, stream.role) for stream in record.wired)
        created_types = {
            role: stream.artifact_type for role, stream in record.outputs.items() if stream.made
        }
        return cls(
            record.step_id,
            record.step_number,
            wired,
            created_types,
            frozenset(record.outputs.keys() - created_types.keys()),
        )


class StepGraph:
    """A plan's operations in order, including the inner steps of collapsed composites."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._exports: dict[OutputReference, Port] = {}
        self._hidden_ids: set[str] = set()
        self.find_stored_step: Callable[[str], StepRecord | None] = lambda step_id: None
        """Looks up a step from outside the plan, such as InteractiveFilter's."""

    def copy(self) -> StepGraph:
        other = StepGraph()
        other.nodes, other._exports = dict(self.nodes), dict(self._exports)
        other._hidden_ids, other.find_stored_step = set(self._hidden_ids), self.find_stored_step
        return other

    def _resolve_port(self, ref: OutputReference) -> Port:
        return self._exports.get(ref, (ref.step_id, ref.role))

    def hide_inner_steps(
        self, inner_ids: list[str], exports: Mapping[OutputReference, Port]
    ) -> None:
        """Hide a collapsed composite's inner steps from later steps, except for its `exports`."""
        self._hidden_ids.update(inner_ids)
        self._exports.update(exports)

    def add(self, step: Step) -> None:
        operation = step.operation
        if not isinstance(operation, OperationDefinition):
            exports = {
                step.output(role): self._resolve_port(ref) for role, ref in step.exports.items()
            }
            self.hide_inner_steps([inner.step_id for inner in step.inner], exports)
            return
        specs, is_curator = operation.get_output_specs(), operation.is_curator()
        passthrough_roles = {
            role for role, spec in specs.items() if is_curator and spec.infer_lineage_from is None
        }
        created_types = {
            role: spec.artifact_type
            for role, spec in specs.items()
            if role not in passthrough_roles or spec.artifact_type != ArtifactTypes.ANY
        }
        wired = tuple(map(self._resolve_port, step.wired))
        self.nodes[step.step_id] = Node(
            step.step_id, step.number, wired, created_types, frozenset(passthrough_roles)
        )

    def remove(self, step: Step) -> None:
        for removed in (step, *step.inner):
            self.nodes.pop(removed.step_id, None)

    def _find_producers(self, ports: list[Port]) -> set[str]:
        """Return the ids of the steps behind `ports`, following passthrough outputs upstream."""
        seen: set[Port] = set()
        while ports:
            port = ports.pop()
            if port not in seen:
                seen.add(port)
                node = self.nodes.get(port[0])
                if node is None and (record := self.find_stored_step(port[0])):
                    node = Node.from_record(record)
                ports += node.wired if node and port[1] in node.passthrough_roles else ()
        return {step_id for step_id, _ in seen}

    def find_implicit_inputs(self, step: Step) -> tuple[OutputReference, ...]:
        """Return the outputs that have one of the step's associated types, among the steps that
        produced its inputs and the earlier steps that descend from those.
        """
        assert isinstance(step.operation, OperationDefinition)
        exported = {port: ref for ref, port in reversed(self._exports.items())}
        references: dict[OutputReference, None] = {}
        for role, sources in step.inputs.items():
            get_associated_types = step.operation.get_associated_types(role)
            if not get_associated_types:
                continue
            refs = [source for source in sources if isinstance(source, OutputReference)]
            related = self._find_producers([self._resolve_port(ref) for ref in refs])
            has_id_sources = len(refs) < len(
                sources
            )  # Any earlier step may have created those ids.
            for node in self.nodes.values():
                if (
                    has_id_sources
                    or node.step_id in related
                    or any(upstream_id in related for upstream_id, _ in node.wired)
                ):
                    related.add(node.step_id)
                    for output, artifact_type in node.created_types.items():
                        if artifact_type not in (*get_associated_types, ArtifactTypes.ANY):
                            continue
                        if node.step_id not in self._hidden_ids:
                            references[
                                OutputReference(node.number, output, artifact_type, node.step_id)
                            ] = None
                        elif (node.step_id, output) in exported:
                            references[exported[node.step_id, output]] = None
        return tuple(references)
