"""The arguments and results of an operation's phases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from artisan_dagster.artifacts.base import Artifact
from artisan_dagster.core.errors import InputError


@dataclass(slots=True, kw_only=True)
class _WithArtifacts:
    input_artifacts: dict[str, list[Any]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    associated: Mapping[tuple[str, str], list[Artifact]] = field(default_factory=dict, repr=False)

    def grouped(self) -> Iterator[dict[str, Any]]:
        """Yield one role-to-artifact dict for each index of the paired roles."""
        roles = {role: artifacts for role, artifacts in self.input_artifacts.items() if artifacts}
        if len({len(artifacts) for artifacts in roles.values()}) > 1:
            raise InputError("grouped() needs roles of one length, but these are independent.")
        return (dict(zip(roles, group, strict=True)) for group in zip(*roles.values(), strict=True))

    def associated_artifacts(self, artifact: Artifact, artifact_type: str) -> list[Any]:
        """Return an input's direct children of a type that its spec lists in `with_associated`."""
        return list(self.associated.get((artifact.artifact_id or "", artifact_type), ()))


@dataclass(slots=True, kw_only=True)
class PreprocessInput(_WithArtifacts):
    """The argument of `preprocess`: the unit's artifacts by role, and an empty directory."""

    preprocess_dir: Path


@dataclass(slots=True, kw_only=True)
class ExecuteInput:
    """The argument of `execute`.

    `inputs` is what `preprocess` returned. Files written under `execute_dir` are passed to
    `postprocess`, and then deleted. Text appended to `log_path` is added to the unit's log.
    """

    execute_dir: Path
    inputs: dict[str, Any] = field(default_factory=dict)
    log_path: Path | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    files_dir: Path | None = None


@dataclass(slots=True, kw_only=True)
class PostprocessInput(_WithArtifacts):
    """The argument of `postprocess`: the files that `execute` wrote, sorted, and what it returned."""

    step_number: int
    postprocess_dir: Path
    file_outputs: list[Path] = field(default_factory=list)
    memory_outputs: Any = None


@dataclass(frozen=True, kw_only=True)
class LineageMapping:
    """Declares the parent of the draft named `draft_original_name`, as `parents=` does."""

    draft_original_name: str
    source_artifact_id: str
    source_role: str
    group_id: str | None = None


@dataclass(slots=True, kw_only=True)
class ArtifactResult:
    """New artifacts, by output role. With `success=False`, the unit fails with `error`."""

    success: bool = True
    error: str | None = None
    artifacts: Mapping[str, Sequence[Artifact]] = field(default_factory=dict)
    lineage: Mapping[str, Sequence[LineageMapping]] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class PassthroughResult:
    """The ids of existing artifacts, by output role. Only a curator may return this."""

    success: bool = True
    error: str | None = None
    passthrough: Mapping[str, Sequence[str]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
