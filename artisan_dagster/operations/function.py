"""`@operation`: a typed function as an operation class."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.artifacts.builtin import DataArtifact
from artisan_dagster.artifacts.registry import MODELS, ArtifactTypes
from artisan_dagster.artifacts.table_reader import read_frame
from artisan_dagster.artifacts.typed_tables import (
    convert_to_pandas,
    convert_to_polars,
    encode_frame_csv,
)
from artisan_dagster.core.errors import DefinitionError, InputError, MissingFileError
from artisan_dagster.core.filenames import shorten_filename, shorten_stem
from artisan_dagster.operations.batch_lineage import (
    Group,
    Output,
    check_metric_order,
    find_parent_groups,
    get_groups,
    join_names,
)
from artisan_dagster.operations.operation import OperationDefinition
from artisan_dagster.operations.params import Patch, as_dict
from artisan_dagster.operations.phases import (
    ArtifactResult,
    ExecuteInput,
    PostprocessInput,
    PreprocessInput,
)
from artisan_dagster.operations.settings import ExecutionConfig, GroupByStrategy, ResourceConfig
from artisan_dagster.operations.signature import Role, Signature, is_frame, read_signature
from artisan_dagster.operations.specs import InputSpec, OutputSpec

if TYPE_CHECKING:
    _ModelType = type
else:
    _ModelType = type(BaseModel)

Outputs = Mapping[str, list[Output | None]]


def convert_to_draft(value: Any, name: str, extension: str, artifact_type: str) -> Artifact:
    """Convert `value` to a draft named `name`. A path and a draft keep their names."""
    if isinstance(value, Artifact):
        return value
    if isinstance(value, Mapping):
        key = (
            ArtifactTypes.CONFIG if artifact_type == ArtifactTypes.CONFIG else ArtifactTypes.METRIC
        )
        return MODELS[key].draft(value, shorten_filename(f"{name}.json"))
    if isinstance(value, Path):
        if not value.is_file():
            raise MissingFileError(f"{value} is not a file.")
        return DataArtifact.draft(value, value.name)
    if is_frame(type(value)):
        remedy = "Cast the column, or write Parquet and return its Path."
        csv_content, metadata = encode_frame_csv(convert_to_polars(value), name, remedy)
        name = shorten_stem(name, ".csv")
        return DataArtifact.draft(csv_content, name, metadata=metadata, extension=".csv")
    if not isinstance(value, bytes | str):
        raise InputError(
            f"A {type(value).__name__} cannot be stored. Use a dict, bytes, a str, a Path, a "
            "DataFrame or a draft."
        )
    content = value.encode() if isinstance(value, str) else value
    return DataArtifact.draft(content, shorten_stem(name, extension), extension=extension)


class _CallableOperationMeta(_ModelType):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Call the plain function. Instances are created by `model_validate`, not by a call."""
        return cls.function(*args, **kwargs)  # type: ignore[attr-defined]


class FunctionOperation(OperationDefinition, metaclass=_CallableOperationMeta):  # type: ignore[metaclass]
    """The base of the classes that `@operation` creates."""

    function: ClassVar[Callable[..., Any]]
    signature: ClassVar[Signature]
    extension: ClassVar[str | None]
    Params: ClassVar[type[BaseModel]]
    InputRole: ClassVar[type[StrEnum]]
    OutputRole: ClassVar[type[StrEnum]]

    params: Any = None

    @field_validator("execution", check_fields=False)
    @classmethod
    def _check_execution(cls, execution: ExecutionConfig) -> ExecutionConfig:
        if cls.independent_items and execution.batch_size is None:
            raise ValueError("the function takes one item. For an aggregate, annotate a list")
        return execution

    @property
    def independent_input_streams(self) -> bool:  # type: ignore[override]
        """An aggregate's roles are unpaired. A step may batch it, and then they are paired."""
        return self.group_by is None and self.execution.batch_size is None

    def get_shared_call_size(self) -> int:
        return 1

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for name, role in self.signature.inputs.items():
            values = inputs.input_artifacts[name]
            if issubclass(role.value_type, Path):
                values = [artifact.materialized_path for artifact in values]
            elif is_frame(role.value_type):
                values = [read_frame(artifact) for artifact in values]
                if role.value_type.__module__.startswith("pandas"):
                    values = [convert_to_pandas(table) for table in values]
            arguments[name] = values if role.is_list else values[0] if values else None
        return arguments

    def execute(self, inputs: ExecuteInput) -> Any:
        argument_names = (
            self.signature.work_dir_arguments
        )  # An unused execute_dir needs no clearing.
        directories = dict.fromkeys(argument_names, inputs.execute_dir) if argument_names else {}
        return type(self).function(**inputs.inputs, **directories, **self.params.__dict__)

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        signature, returned = self.signature, inputs.memory_outputs
        values = returned if signature.returns_tuple else (returned,)
        if not (isinstance(values, tuple) and len(values) == len(signature.outputs)):
            raise InputError(f"{self.name} must return a tuple of {list(signature.outputs)}.")
        sources = [artifact for role in inputs.input_artifacts.values() for artifact in role]
        name = join_names(sources) if self.independent_items and sources else self.name
        extension = self._get_extension(sources)
        outputs = {
            key: self._draft_outputs(key, role, value, name, extension)
            for (key, role), value in zip(signature.outputs.items(), values, strict=True)
        }
        is_batch = bool(sources and self.execution.batch_size and not self.independent_items)
        subjects = _find_metric_subjects(signature.outputs, outputs, is_batch)
        if is_batch:
            self._link_batch(outputs, subjects, inputs.input_artifacts)
        for key, subject_outputs in subjects.items():
            for metric, subject in zip(outputs[key], subject_outputs, strict=True):
                if metric and subject and metric.draft.declared_parents is None:
                    metric.draft.declared_parents = [subject.draft]
        return ArtifactResult(
            artifacts={
                key: [output.draft for output in role_outputs if output]
                for key, role_outputs in outputs.items()
            }
        )

    def _get_extension(self, sources: Sequence[Artifact]) -> str:
        """Return the extension of bytes or text that derive from `sources`."""
        if self.extension is not None:
            return self.extension
        if sources and sources[0].artifact_type not in (ArtifactTypes.METRIC, ArtifactTypes.CONFIG):
            return sources[0].extension or ""
        return ""

    def _draft_outputs(
        self, key: str, role: Role, value: Any, name: str, extension: str
    ) -> list[Output | None]:
        if value is None:
            if role.optional:
                return []
            raise InputError(
                f"{self.name} returned None for {key!r}. To allow that, add `| None` to its annotation."
            )
        is_iterable = isinstance(value, Iterable) and not isinstance(
            value, bytes | str | Mapping | Artifact
        )
        if role.is_list and (not is_iterable or is_frame(type(value))):
            raise InputError(f"{self.name} must return a list for {key!r}, as it is annotated.")
        suffix, paths = _get_name_suffix(role), []
        outputs: list[Output | None] = []
        for index, item in enumerate(value if role.is_list else [value]):
            if item is None:
                if not role.optional_elements:
                    raise InputError(
                        f"{self.name} returned None at index {index} of {key!r}. To allow that, "
                        "annotate the return value as `list[... | None]`."
                    )
                outputs.append(None)
                continue
            paths += [item] if isinstance(item, Path) else []
            stem = f"{name}_{index}{suffix}" if role.is_list else name + suffix
            draft = convert_to_draft(item, stem, extension, role.artifact_type)
            outputs.append(Output(draft, item if draft is item or isinstance(item, Path) else None))
        if len(set(paths)) < len(paths):
            raise InputError(f"{self.name} returned a path twice. Write each output to a new file.")
        return outputs

    def _link_batch(
        self,
        outputs: Outputs,
        subjects: Outputs,
        inputs: Mapping[str, Sequence[Artifact]],
    ) -> None:
        """Set the parents and names of a batch's outputs. Metrics with a subject get only a name."""
        roles, groups = self.signature.outputs, get_groups(inputs)
        subject_groups: dict[int, Group] = {}
        for key in sorted(outputs, key=subjects.__contains__):
            role, role_outputs = roles[key], outputs[key]
            subject_outputs = subjects.get(key) or [None] * len(role_outputs)
            if not role.is_list:
                for (draft, named_value), subject in zip(
                    filter(None, role_outputs), subject_outputs, strict=True
                ):
                    if named_value is not draft and not subject:
                        draft.declared_parents = [
                            a for artifact in inputs.values() for a in artifact
                        ]
                continue
            unlinked = [
                None if s else output
                for output, s in zip(role_outputs, subject_outputs, strict=True)
            ]
            label = f"the output {key!r} of {self.name}"
            parents = find_parent_groups(unlinked, groups, label)
            if key in subjects:
                check_metric_order(role_outputs, subject_groups, groups, label)
            elif role.artifact_type != ArtifactTypes.METRIC:
                subject_groups = parents
            for index, (output, subject) in enumerate(
                zip(role_outputs, subject_outputs, strict=True)
            ):
                if output is None:
                    continue
                if index in parents:
                    if output.draft.declared_parents is not None:  # One draft was returned twice.
                        output = role_outputs[index] = output._replace(
                            draft=output.draft.model_copy()
                        )
                    output.draft.declared_parents = list(parents[index])
                if output.named_value is None:
                    is_fan_out = not subject and len(role_outputs) != len(groups)
                    sources = [subject.draft] if subject else parents[index]
                    self._rename_draft(output.draft, role, sources, f"_{index}" * is_fan_out)

    def _rename_draft(
        self, draft: Artifact, role: Role, sources: Sequence[Artifact], suffix: str
    ) -> None:
        if issubclass(role.value_type, bytes | str):
            draft.extension = self._get_extension(sources)
        stem = join_names(sources) + suffix + _get_name_suffix(role)
        draft.original_name = shorten_stem(stem, draft.extension or "")


def _get_name_suffix(role: Role) -> str:
    return "_metrics" if role.artifact_type == ArtifactTypes.METRIC else ""


def _find_metric_subjects(roles: Mapping[str, Role], outputs: Outputs, is_batch: bool) -> Outputs:
    """Return, by role, the output that each metric describes, so that Filter finds it from there.

    That requires one other role, with one output per metric or a single output. In a batch, a list
    is per item and a single value is per batch, so neither describes the other.
    """
    if len(roles) == 1:
        return {}
    metrics = [key for key, role in roles.items() if role.artifact_type == ArtifactTypes.METRIC]
    others = [key for key in roles if key not in metrics]
    subjects = {}
    for key in metrics if len(others) == 1 else ():
        subject_outputs = outputs[others[0]]
        if is_batch and roles[key].is_list != roles[others[0]].is_list:
            continue
        if len(subject_outputs) == 1 and not is_batch:
            subject_outputs = subject_outputs * len(outputs[key])
        if len(subject_outputs) == len(outputs[key]):
            subjects[key] = subject_outputs
    return subjects


def operation(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    output: str | None = None,
    extension: str | None = None,
    group_by: GroupByStrategy | str | None = None,
    version: str | None = None,
    cacheable: bool = True,
    resources: Patch = None,
    execution: Patch = None,
) -> Any:
    """Turn a typed function into an operation. Calling the result still calls the function.

    Arguments annotated with `Path`, an artifact class or a `DataFrame` are input roles, and a list
    of those declares an aggregate. A `WorkDir` receives an empty directory. The rest are params.

    A returned dict is a metric, in the role `metrics`. Bytes, a str, a path or a frame is data, in
    the role `data`. `output` renames the role, and `extension` is that of returned bytes or text,
    by default the input's. The other options are those of `OperationDefinition`.

    Example:
        @operation
        def count_lines(text: Path, comment: str = "#") -> dict:
            lines = text.read_text().splitlines()
            return {"lines": sum(not line.startswith(comment) for line in lines)}

        pipeline.run(count_lines, inputs={"text": files.output("data")}).output("metrics")
    """
    if function is None:
        options = {key: value for key, value in locals().items() if key != "function"}
        return partial(operation, **options)
    if not inspect.isfunction(inspect.unwrap(function)) or inspect.iscoroutinefunction(function):
        raise DefinitionError(
            f"@operation takes a plain function, not {function!r}. Pass options by keyword."
        )
    signature, fields = read_signature(function, output)
    identity = {"__module__": function.__module__, "__qualname__": function.__qualname__}
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, protected_namespaces=())
    params = create_model("Params", __config__=config, __module__=function.__module__, **fields)
    params.__qualname__ = f"{function.__qualname__}.Params"
    needs_params = any(field.is_required() for field in params.model_fields.values())
    aggregate = any(role.is_list for role in signature.inputs.values())
    batching: dict[str, Any] = {"artifacts_per_unit": "all"} if aggregate else {}
    settings = ExecutionConfig(**batching | as_dict(execution, "execution"))
    if signature.inputs and not aggregate and settings.batch_size is None:
        raise DefinitionError(
            f"{function.__name__} takes one item. For an aggregate, annotate a list."
        )
    namespace = identity | {
        "__doc__": function.__doc__,
        "__annotations__": {
            "params": params,
            "resources": ResourceConfig,
            "execution": ExecutionConfig,
        },
        "params": Field() if needs_params else Field(default_factory=params),
        "resources": ResourceConfig(**as_dict(resources, "resources")),
        "execution": settings,
        "name": name or function.__name__,
        "description": (inspect.getdoc(function) or "").partition("\n\n")[0],
        "function": staticmethod(function),
        "signature": signature,
        "extension": extension and f".{extension.lstrip('.')}",
        "version": version,
        "cacheable": cacheable,
        "group_by": group_by,
        "independent_items": bool(signature.inputs) and not aggregate,
        "Params": params,
        **_build_role_attributes(signature),
    }
    return _CallableOperationMeta(function.__name__, (FunctionOperation,), namespace)


def _build_role_attributes(signature: Signature) -> dict[str, Any]:
    inputs = {
        key: InputSpec(
            artifact_type=role.artifact_type,
            required=not role.optional,
            materialize=issubclass(role.value_type, Path),
        )
        for key, role in signature.inputs.items()
    }
    outputs = {
        key: OutputSpec(
            artifact_type=role.artifact_type,
            required=not (role.optional or role.is_list),
            infer_lineage_from={"inputs": list(inputs)},
        )
        for key, role in signature.outputs.items()
    }
    # Members get a prefix, because a role may be named like an attribute of str or Enum.
    enums = {
        enum_name: StrEnum(enum_name, {f"ROLE_{key}": key for key in roles})
        for enum_name, roles in (("InputRole", inputs), ("OutputRole", outputs))
    }
    return {"inputs": inputs, "outputs": outputs, **enums}
