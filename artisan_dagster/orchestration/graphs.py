"""`build_graph`: converts a composite to a Dagster graph."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dagster as dg

from artisan_dagster.core.errors import InputError
from artisan_dagster.operations.params import Patch, instantiate_definition
from artisan_dagster.operations.settings import parse_enum
from artisan_dagster.orchestration import names, ops
from artisan_dagster.orchestration.dagster_internals import get_op_path
from artisan_dagster.orchestration.execution import convert_input_errors, get_partition_key
from artisan_dagster.orchestration.feeds import build_external_reference
from artisan_dagster.orchestration.launch import StepConfig, apply_overrides, get_launch_params
from artisan_dagster.orchestration.output import StepOutput
from artisan_dagster.orchestration.recording import LaunchPlan, build_rewiring_error
from artisan_dagster.orchestration.step_asset import compute_code_version, get_summary
from artisan_dagster.planning.composite import CompositeDefinition
from artisan_dagster.planning.implicit_inputs import Port
from artisan_dagster.planning.plan import Intermediates
from artisan_dagster.planning.step import Step


@ops.cache_definitions
def build_graph(
    composite: type[CompositeDefinition],
    params: Patch = None,
    *,
    name: str | None = None,
    roles: Sequence[str] | None = None,
    intermediates: str = Intermediates.DISCARD,
    io_manager_key: str = names.IO_MANAGER_KEY,
    **options: Any,
) -> dg.GraphDefinition:
    """Return a composite as a graph with one op per inner step, for use in a custom job.

    Its ins and outs are the composite's roles, and its config is the composite's params. `roles`
    selects the inputs to expose, so that optional ones can be omitted. Inner edges pass through
    staging and are not stored, unless `intermediates` is "persist". `options` are as for `build_op`.

    Example:
        @dg.job(resource_defs={"artisan_io_manager": ArtifactIOManager(delta_root="runs/delta")})
        def score_files():
            build_graph(TransformAndScore)(dataset=build_op(IngestData, ["data/*.csv"])())
    """
    if not (isinstance(composite, type) and issubclass(composite, CompositeDefinition)):
        raise InputError(f"build_graph takes a CompositeDefinition subclass, not {composite!r}.")
    dagster_options = {key: options.pop(key) for key in ops.OP_OPTIONS if key in options}
    discard_intermediates = (
        parse_enum(Intermediates, intermediates, "intermediates") == Intermediates.DISCARD
    )
    graph = _GraphBuilder(composite, name or composite.name, roles, {**options, "params": params})
    return graph.build_definition(discard_intermediates, io_manager_key, dagster_options)


class _GraphBuilder:
    def __init__(
        self,
        composite: type[CompositeDefinition],
        name: str,
        roles: Sequence[str] | None,
        arguments: dict[str, Any],
    ) -> None:
        self.composite, self.name = composite, name
        instance = instantiate_definition(composite, arguments["params"])
        self.specs = instance.get_input_specs()
        self.in_names = names.assign_unique_names(map(str, self.specs if roles is None else roles))
        self.metrics = ops.METRICS if ops.METRICS not in self.in_names else f"other_{ops.METRICS}"
        self.arguments = arguments | {
            "inputs": {role: build_external_reference(role) for role in self.in_names}
        }
        self.config = StepConfig(
            instance, get_launch_params(instance), skip_cache=arguments.get("skip_cache", False)
        )
        self.plan, self.exports = self._expand_composite(self.arguments, None)
        self.nodes = names.assign_unique_names(
            (step.key for step in self.plan.steps),
            lambda key: names.to_identifier(key.removeprefix(f"{name}.")),
        )
        self.out_names = {
            step.key: names.assign_unique_names(step.output_types) for step in self.plan.steps
        }

    def _expand_composite(
        self, arguments: Mapping[str, Any], partition: str | None
    ) -> tuple[LaunchPlan, dict[str, Port]]:
        plan = LaunchPlan(partition=partition)
        _, outputs = plan.expand(self.composite, name=self.name, **arguments)
        return plan, {role: plan.get_port(ref) for role, ref in outputs.outputs.items()}

    def _plan_launch(self, config: Mapping[str, Any], partition: str | None = None) -> LaunchPlan:
        overrides = apply_overrides(
            self.composite, self.arguments, self.config.extract_overrides(config)
        )
        if not overrides and partition is None:
            return self.plan
        plan, exports = self._expand_composite(self.arguments | overrides, partition)
        plan.check_same_wiring(self.plan)
        if exports != self.exports:
            raise build_rewiring_error(self.name)
        return plan

    def _get_input_name(self, port: Port) -> str:
        key, role = port
        return f"{self.nodes[key]}__{self.out_names[key][role]}" if key else self.in_names[role]

    def build_definition(
        self, discard_intermediates: bool, io_manager_key: str, options: Mapping[str, Any]
    ) -> dg.GraphDefinition:
        plan, name = self.plan, names.to_identifier(self.name)
        if not plan.steps:
            raise InputError(f"{self.composite.name} has no steps: compose never calls ctx.run.")
        reads = {
            step.key: dict.fromkeys(map(plan.get_port, step.references)) for step in plan.steps
        }
        # Dagster requires every graph input to be mapped to an op input.
        unread = [("", r) for r in self.in_names if all(("", r) not in p for p in reads.values())]
        reads[plan.steps[0].key] |= dict.fromkeys(unread)
        definitions, dependencies, mappings = [], {}, []
        for step in plan.steps:
            node, ports = self.nodes[step.key], reads[step.key]
            ins = {self._get_input_name(port): ops.build_stream_input() for port in ports}
            mappings += [(self._get_input_name(port), node) for port in ports if not port[0]]
            if self.in_names and ops.uses_associates(step.operation):
                ins[self.metrics] = ops.build_metrics_input()
                mappings.append((self.metrics, node))
            definitions.append(
                self._build_op(
                    step, f"{name}__{node}", ins, discard_intermediates, io_manager_key, options
                )
            )
            dependencies[dg.NodeInvocation(f"{name}__{node}", node)] = {
                self._get_input_name((key, role)): dg.DependencyDefinition(
                    self.nodes[key], self.out_names[key][role]
                )
                for key, role in ports
                if key
            }
        # A graph is called with its inputs in the order of their mappings.
        order = [*self.in_names.values(), self.metrics]
        mappings.sort(key=lambda mapping: order.index(mapping[0]))
        out_names = names.assign_unique_names(self.exports)

        def map_config(config: Mapping[str, Any]) -> dict[str, Any]:
            self._plan_launch(config)  # Raises on invalid config, which rejects the launch.
            return {node: {"config": config} for node in self.nodes.values()}

        return dg.GraphDefinition(
            name,
            description=get_summary(self.config.operation),
            node_defs=definitions,
            dependencies=dependencies,
            input_mappings=[
                dg.InputMapping(
                    graph_input_name=label, mapped_node_name=node, mapped_node_input_name=label
                )
                for label, node in mappings
            ],
            output_mappings=[
                dg.OutputMapping(out_names[role], self.nodes[key], self.out_names[key][inner_role])
                for role, (key, inner_role) in self.exports.items()
            ],
            config=dg.ConfigMapping(map_config, self.config.build_schema()),
        )

    def _build_op(
        self,
        step: Step,
        name: str,
        ins: Mapping[str, dg.In],
        discard_intermediates: bool,
        io_manager_key: str,
        options: Mapping[str, Any],
    ) -> dg.OpDefinition:
        inner_edges = {r for r in step.output_types if (step.key, r) not in self.exports.values()}

        @dg.op(
            name=name,
            description=get_summary(step.operation),
            ins=ins,
            out=ops.build_outputs(step.operation, io_manager_key),
            config_schema=dg.Field(dg.Any),
            required_resource_keys={io_manager_key},
            code_version=compute_code_version(step),
            **options,
        )
        def run_op(
            context: dg.OpExecutionContext, **loaded: Any
        ) -> Iterator[dg.Output[StepOutput]]:
            with convert_input_errors():
                plan = self._plan_launch(context.op_config, get_partition_key(context))
                launched = plan.get_step(step.key)
                values = {
                    ref: loaded[self._get_input_name(plan.get_port(ref))]
                    for ref in launched.references
                }
                # The alias distinguishes two uses of one graph in a job.
                graph_path = get_op_path(context).rpartition(".")[0] or self.name
                launched = replace(
                    launched,
                    key=graph_path + step.key.removeprefix(self.name),
                    held=frozenset(inner_edges if discard_intermediates else ()),
                )
                associates = loaded.get(self.metrics)
                yield from ops.run_in_op(context, launched, values, associates, io_manager_key)

        return run_op
