"""Request and response models of the operators service, shared by HTTP, MCP and the CLI."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import Kind, OperatorManifest
from artisan_dagster.rows.registry.entries import State

MAX_BODY_BYTES = 1 << 20
SAMPLE_ROWS, MAX_SAMPLE_ROWS = 300, 2_000
MODEL_SAMPLE_ROWS, MAX_MODEL_SAMPLE_ROWS = 5, 50
MAX_EXAMPLES = 20
EXCERPT_CHARACTERS = 300
MAX_LISTED_INPUTS = 500
WAIT_SECONDS, MAX_WAIT_SECONDS = 10, 60

Name = Annotated[str, Field(min_length=1, max_length=256)]
Params = Annotated[dict[str, Any], Field(description="Must match the manifest's params_schema.")]
Recipe = Annotated[
    dict[str, Any],
    Field(description='For example {"steps": [{"operator": "name@version", "params": {}}]}.'),
]
Columns = Annotated[
    list[str] | None, Field(description="The input's column names, to check references to them.")
]
SampleSize = Annotated[
    int | None,
    Field(
        ge=1,
        le=MAX_SAMPLE_ROWS,
        description=f"{SAMPLE_ROWS} by default. If a model is called, {MODEL_SAMPLE_ROWS}, "
        f"and at most {MAX_MODEL_SAMPLE_ROWS}.",
    ),
]
Seed = Annotated[int, Field(ge=0, lt=2**32, description="The seed of the sample and the operator.")]
IncludeValues = Annotated[
    bool, Field(description="Include each row's value. Set to false for a shorter response.")
]
WaitSeconds = Annotated[
    float,
    Field(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait before returning `running`."),
]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _check_serializable(cls, data: Any) -> Any:
        """Reject data that Python's JSON parser accepts but a response could not serialize."""
        to_json(data, fallback=str)
        return data


class Problem(BaseModel):
    code: str
    message: str
    details: dict[str, Any] = {}

    @classmethod
    def from_error(cls, error: OperatorError) -> Self:
        return cls(code=error.code, message=error.message, details=error.details)


class Limits(BaseModel):
    body_bytes: int = MAX_BODY_BYTES
    sample_rows: int = SAMPLE_ROWS
    max_sample_rows: int = MAX_SAMPLE_ROWS
    model_sample_rows: int = MODEL_SAMPLE_ROWS
    max_model_sample_rows: int = MAX_MODEL_SAMPLE_ROWS
    preview_seconds: float


class Session(BaseModel):
    role: Literal["person", "agent"]
    user: str = Field(description="The name that changes to the allowlist are recorded under.")
    store: str
    folders: list[str]
    limits: Limits


class Operator(BaseModel):
    """An operator, or a plugin entry point that is not loaded and so has no manifest."""

    name: str
    version: str
    provider: str
    state: State
    current: bool
    kind: Kind | None = None
    description: str = ""
    has_thresholds: bool = False
    error: str | None = None


class OperatorDetail(Operator):
    manifest: OperatorManifest | None
    manifest_hash: str | None


class Operators(BaseModel):
    operators: list[Operator]


class OperatorVersions(BaseModel):
    name: str
    current: str | None
    versions: list[Operator]


class ParamError(BaseModel):
    pointer: str = Field(description="A JSON pointer into the params, or empty for all of them.")
    message: str
    code: str = "params_invalid"


class ValidationRequest(Request):
    params: Params = {}
    columns: Columns = None


class Validation(BaseModel):
    valid: bool
    errors: list[ParamError]
    params: dict[str, Any] | None = Field(
        default=None, description="If valid, the params with defaults."
    )
    columns: list[str] | None = Field(
        default=None, description="If valid, the columns after this step."
    )


class RecipeRequest(Request):
    recipe: Recipe


class RecipeValidationRequest(RecipeRequest):
    columns: Columns = None


class StepValidation(Validation):
    index: int
    operator: str
    version: str


class RecipeValidation(BaseModel):
    valid: bool
    steps: list[StepValidation]


class UpgradePlan(BaseModel):
    steps: list[dict[str, Any]] = Field(
        description="Each has index, operator, from, to, changes, params_valid and errors."
    )


class Input(Request):
    """The rows to sample: a stored table, or a file in a directory that the server may read."""

    table_id: Name | None = Field(
        default=None, description="A stored table's id, or pipeline/step."
    )
    source_id: str | None = Field(
        default=None, min_length=1, max_length=4096, description="A file's path."
    )
    column_roles: dict[str, Literal["content", "metadata"]] | None = Field(
        default=None, description="For a file: the role of each column. Content forms the row key."
    )

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if (self.table_id is None) == (self.source_id is None):
            raise ValueError("Set exactly one of table_id and source_id")
        if self.table_id is not None and self.column_roles is not None:
            raise ValueError("column_roles applies only to source_id, not to table_id")
        return self


class Column(BaseModel):
    name: str
    type: str
    role: Literal["content", "metadata"]
    is_text: bool


class ListedInput(BaseModel):
    kind: Literal["table", "file"]
    label: str
    input: Input
    rows: int | None = None
    columns: list[Column] = []
    error: str | None = None


class Inputs(BaseModel):
    inputs: list[ListedInput]
    truncated: bool


class PreviewRequest(Request):
    input: Input
    params: Params = {}
    sample_size: SampleSize = None
    seed: Seed = 0
    wait_seconds: WaitSeconds = WAIT_SECONDS


class StatisticsRequest(PreviewRequest):
    values: IncludeValues = True


class Sample(BaseModel):
    rows: int
    seed: int
    total_rows: int
    content_columns: list[str]
    malformed_lines: int = Field(description="The number of malformed lines that were skipped.")


class Example(BaseModel):
    """One row. `before` and `after` map columns to excerpts; `after` has only changed columns."""

    row_key: str
    occurrence: int
    excerpt: str
    before: dict[str, str | None] = {}
    after: dict[str, str | None] = {}
    reason_code: str | None = None
    reason: str | None = None
    statistic_name: str | None = None
    statistic_value: float | None = None
    statistic_text: str | None = None
    threshold: dict[str, Any] | None = None
    split: str | None = None
    related_row_key: str | None = None
    related_excerpt: str | None = None


class Examples(BaseModel):
    kept: list[Example] = []
    changed: list[Example] = []
    dropped: list[Example] = []
    added: list[Example] = []
    split_assigned: list[Example] = []


class Value(BaseModel):
    row_key: str
    occurrence: int
    value: float | None
    excerpt: str


class Threshold(BaseModel):
    """`below` drops values under `current`, `above` those over it, and both drop a null."""

    param: str
    statistic: str
    unit: str
    drop_when: Literal["below", "above"]
    pair_param: str | None
    current: float | None
    constant: bool
    dropped: int | None = Field(description="The number of sampled rows dropped at `current`.")
    percentiles: dict[str, float] = Field(description="Values by percentile, from 0 to 100.")
    values: list[Value]


class PreviewResult(BaseModel):
    sample: Sample | None = None
    within_sample_only: bool = Field(
        default=False,
        description="The operator compares rows, so results on the full table may differ.",
    )
    counts: dict[str, int] | None = None
    reasons: dict[str, int] | None = Field(default=None, description="Dropped rows by reason code.")
    examples: Examples | None = None
    report: Any = None
    thresholds: list[Threshold] | None = None


class Preview(PreviewResult):
    preview_id: str
    kind: Literal["preview", "statistics"]
    status: Literal["running", "done", "failed"]
    operator: str
    version: str
    params: dict[str, Any]
    created_at: datetime
    error: Problem | None = None


class AllowlistChange(Request):
    distribution: Name
    distribution_version: Name
    entry_point: Name
    reason: str = Field("", max_length=2000)


class AllowlistRecord(BaseModel):
    distribution: str
    distribution_version: str
    entry_point: str
    action: Literal["allow", "revoke"]
    reason: str
    changed_by: str
    created_at: datetime


class EntryPoint(BaseModel):
    distribution: str
    distribution_version: str
    entry_point: str
    target: str
    summary: str
    allowed: bool
    state: State
    error: str | None
    operators: list[str]


class Allowlist(BaseModel):
    entry_points: list[EntryPoint]
    history: list[AllowlistRecord] = Field(description="Newest first.")
