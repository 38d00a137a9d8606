"""The specifications of an operation's input and output roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """One input role.

    `materialize` writes each artifact to disk for the operation, with the extension
    `materialize_as` if that is set. `hydrate=False` loads names and ids without content.
    `with_associated` lists the types of direct children, created in this run, to load as well.
    """

    artifact_type: str = ArtifactTypes.ANY
    required: bool = True
    description: str = ""
    materialize: bool = True
    hydrate: bool = True
    materialize_as: str | None = None
    with_associated: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.materialize_as and not self.materialize:
            raise InputError("InputSpec: materialize_as needs materialize=True.")
        if isinstance(self.with_associated, str):
            raise InputError("InputSpec: with_associated is a tuple of types, such as ('metric',).")

    def accepts_type(self, artifact_type: str) -> bool:
        return ArtifactTypes.matches(self.artifact_type, artifact_type)


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """One output role.

    `infer_lineage_from` lists the candidate parents: `{"inputs": [roles]}`, `{"inputs": []}` for
    no parent, or `{"outputs": [roles]}` for a sibling output.
    """

    artifact_type: str = ArtifactTypes.ANY
    description: str = ""
    required: bool = True
    infer_lineage_from: Mapping[str, Sequence[str]] | None = None

    def __post_init__(self) -> None:
        lineage = self.infer_lineage_from
        if lineage is None:
            return
        has_valid_key = list(lineage) in (["inputs"], ["outputs"])
        if not has_valid_key or any(isinstance(roles, str) for roles in lineage.values()):
            raise InputError(
                f"OutputSpec: infer_lineage_from is {lineage!r}. It must have one key, 'inputs' or "
                "'outputs', with a list of roles. For no parent, write {'inputs': []}."
            )
