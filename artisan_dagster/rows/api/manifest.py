"""`OperatorManifest`: the declared name, kind, params and resources of an operator."""

import hashlib
import json
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.params_schema import check_schema


class Kind(StrEnum):
    """The category of an operator, which determines its allowed effects."""

    FILTER = "filter"
    DEDUPLICATOR = "deduplicator"
    SELECTOR = "selector"
    MAPPER = "mapper"
    LABELER = "labeler"
    GENERATOR = "generator"
    REPORT = "report"
    EXPORTER = "exporter"


ALLOWED_EFFECTS: dict[Kind, tuple[str, ...]] = {
    Kind.FILTER: ("drop",),
    Kind.DEDUPLICATOR: ("drop",),
    Kind.SELECTOR: ("drop", "assign_split"),
    Kind.MAPPER: ("change", "add_columns", "drop"),
    Kind.LABELER: ("add_columns", "drop"),
    Kind.GENERATOR: ("add_rows",),
    Kind.REPORT: (),
    Kind.EXPORTER: (),
}

_ResourceClass = Literal["light", "medium", "heavy"]


class _Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ColumnSpec(_Spec):
    """A column that an operator reads or writes. A required input must exist."""

    name: str
    type: str = "string"
    required: bool = True
    role: Literal["content", "metadata", "system"] = "metadata"


class ThresholdSpec(_Spec):
    """A numeric param that bounds a statistic. `pair_param` is the other bound of a range."""

    param: str
    statistic: str
    unit: str = ""
    drop_when: Literal["below", "above"]
    pair_param: str | None = None


class ResourceSpec(_Spec):
    """The resources that an operator requires. In Dagster, `queue` names its pool."""

    queue: Literal["curation", "labeling", "datajuicer", "designer"] = "curation"
    cpu_class: _ResourceClass = "light"
    memory_class: _ResourceClass = "light"
    endpoint_role: Literal["classifier", "judge", "generation", "embeddings"] | None = None
    needs_lease: bool = False


class OperatorManifest(_Spec):
    """An operator's name, kind and params. To change any of it, publish a new version.

    An invalid field raises OperatorError with the code `operator_invalid_manifest`.
    """

    name: str = Field(pattern=r"^[a-z][a-z0-9_]{1,63}$")
    version: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]{0,63}$")
    description: str = ""
    provider: str = Field("native", pattern=r"^(native|datajuicer|data_designer|plugin:[\w.-]+)$")
    provider_version: str = ""
    kind: Kind
    scope: Literal["row", "dataset"] = "row"
    deterministic: bool = True
    params_schema: dict[str, Any] = {"type": "object", "additionalProperties": False}
    input_columns: tuple[ColumnSpec, ...] = ()
    output_columns: tuple[ColumnSpec, ...] = ()
    thresholds: tuple[ThresholdSpec, ...] = ()
    resources: ResourceSpec = ResourceSpec()

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as validation_error:
            first_error = validation_error.errors()[0]
            if isinstance(cause := first_error.get("ctx", {}).get("error"), OperatorError):
                raise cause from None
            location = ".".join(map(str, first_error["loc"])) or "manifest"
            raise OperatorError(
                "operator_invalid_manifest", f"{location}: {first_error['msg']}."
            ) from None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        self.to_canonical_json()
        check_schema(self.params_schema)
        properties = self.params_schema.get("properties", {})
        for spec in self.thresholds:
            for name in filter(None, (spec.param, spec.pair_param)):
                if properties.get(name, {}).get("type") not in ("integer", "number"):
                    raise ValueError(f"the threshold's param {name!r} must be a numeric param")
        if self.resources.needs_lease and not self.resources.endpoint_role:
            raise ValueError("needs_lease requires an endpoint_role")
        return self

    def to_canonical_json(self) -> str:
        """Serialize the manifest as compact JSON with sorted keys."""
        fields = self.model_dump(mode="json") | {"params_schema": self.params_schema}
        try:
            return json.dumps(
                fields, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"params_schema must be plain JSON ({error})") from None

    @property
    def ref(self) -> str:
        """`name@version`, the reference that recipes use."""
        return f"{self.name}@{self.version}"

    @property
    def identity(self) -> str:
        """The SHA-256 of the canonical JSON."""
        return hashlib.sha256(self.to_canonical_json().encode()).hexdigest()
