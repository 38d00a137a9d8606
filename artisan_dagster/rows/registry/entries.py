"""An entry of the operator catalog."""

from dataclasses import dataclass, field
from enum import StrEnum

from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import RowOperator, check_operator


class State(StrEnum):
    """Only an operator that is `allowed` can run."""

    ALLOWED = "allowed"
    NOT_ALLOWED = "not_allowed"
    INVALID_MANIFEST = "invalid_manifest"
    FAILED_TO_LOAD = "failed_to_load"
    DUPLICATE = "duplicate"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An operator in the catalog. `error` is the reason why it cannot run."""

    name: str
    version: str
    provider: str
    state: State = State.ALLOWED
    manifest: OperatorManifest | None = None
    error: str | None = None
    operator: RowOperator | None = field(default=None, repr=False, compare=False)

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"

    @classmethod
    def from_operator(cls, operator: RowOperator) -> Entry:
        manifest = check_operator(operator)
        return cls(
            name=manifest.name,
            version=manifest.version,
            provider=manifest.provider,
            manifest=manifest,
            operator=operator,
        )
