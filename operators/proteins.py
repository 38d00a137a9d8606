"""Finds the proteins of a FASTA file that have many relatives in a database, with HMMER's phmmer.

The default files are the UniProt sequences (by the UniProt Consortium) in Debian's package
`mmseqs2-examples`. `phmmer` is in the package `hmmer`.
"""

import csv
import gzip
from collections.abc import Iterator
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field, FilePath, PositiveFloat, PositiveInt

from artisan_dagster import (
    Artifact,
    ArtifactResult,
    DataArtifact,
    ExecuteInput,
    ExecutionConfig,
    FileRefArtifact,
    Filter,
    IngestFiles,
    InputSpec,
    MetricArtifact,
    OperationDefinition,
    OutputSpec,
    PipelineManager,
    PostprocessInput,
    PreprocessInput,
    ResourceConfig,
    ToolSpec,
    run_command,
)

EXAMPLES = Path("/usr/share/doc/mmseqs2/example-data")
QUERIES, DATABASE = EXAMPLES / "QUERY.fasta.gz", EXAMPLES / "DB.fasta.gz"
COLUMNS = ["protein", "length", "hits", "best_hit", "best_score", "best_evalue"]


def _parse_fasta(content: bytes) -> Iterator[tuple[str, str]]:
    """Yield the header and sequence of each FASTA record."""
    text = (gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content).decode()
    preamble, *records = f"\n{text}".split("\n>")
    if preamble.strip() or not records:
        raise ValueError("This is not a FASTA file: it must start with '>'.")
    for record in records:
        header, _, sequence = record.partition("\n")
        yield header.strip(), "".join(sequence.split())


def _get_protein_name(header: str) -> str:
    """Return the UniProt accession in `header`, or else its first word."""
    word = next(iter(header.split()), "unnamed")
    return word.split("|")[1] if word.startswith(("sp|", "tr|")) else word


class IngestProteins(IngestFiles):
    """Create one artifact per FASTA record, whose id is independent of the file's other records."""

    name = "ingest_proteins"
    description = "Split FASTA files, gzipped or not, into proteins."

    class OutputRole(StrEnum):
        proteins = "proteins"

    outputs = {"proteins": OutputSpec(artifact_type="data")}

    limit: PositiveInt | None = Field(default=None, description="The maximum records per file.")

    def convert_file(self, file_ref: FileRefArtifact, step_number: int) -> list[Artifact]:
        drafts: list[Artifact] = []
        for header, sequence in islice(_parse_fasta(file_ref.read_content()), self.limit):
            name = _get_protein_name(header).replace("/", "_")  # It is also used as a file name.
            # With the file as a parent, adding one protein would change the ids of all the others.
            content = f">{header}\n{sequence}\n".encode()
            drafts.append(DataArtifact.draft(content, f"{name}.fasta", parents=[]))
        return drafts


class SearchProtein(OperationDefinition):
    """Search a database with one protein, and summarize the hits."""

    name = "search_protein"
    description = "Count a protein's relatives in a database, with phmmer."
    independent_items = True
    tool: ToolSpec = ToolSpec(executable="phmmer")
    resources: ResourceConfig = ResourceConfig(memory_gb=1)

    class InputRole(StrEnum):
        protein = "protein"

    class OutputRole(StrEnum):
        scores = "scores"

    inputs = {"protein": InputSpec(artifact_type="data")}
    outputs = {
        "scores": OutputSpec(artifact_type="metric", infer_lineage_from={"inputs": ["protein"]})
    }

    database: FilePath = Field(description="A FASTA file. Its content is part of the cache key.")
    evalue: PositiveFloat = Field(default=1e-5, description="The maximum E-value of a hit.")

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        return {
            "paths": [protein.materialized_path for protein in inputs.input_artifacts["protein"]]
        }

    def execute(self, inputs: ExecuteInput) -> list[str]:
        table = inputs.execute_dir / "hits.tbl"
        options = [
            "--cpu",
            self.resources.cpus - 1,
            "-E",
            self.evalue,
            "--noali",
            "--tblout",
            table,
        ]
        tables = []
        for path in inputs.inputs["paths"]:
            command = [*self.tool.parts(), *options, path, self.database.absolute()]
            run_command(self.environments.current(), command, cwd=inputs.execute_dir)
            tables.append(table.read_text())
        return tables

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        drafts = []
        proteins = inputs.input_artifacts["protein"]
        for protein, table in zip(proteins, inputs.memory_outputs, strict=True):
            hits = [line.split() for line in table.splitlines() if not line.startswith("#")]
            ((header, sequence),) = _parse_fasta(protein.read_content())
            scores: dict[str, Any] = {
                "protein": _get_protein_name(header),
                "length": len(sequence),
                "hits": len(hits),
            }
            if hits:  # phmmer lists the best hit first.
                target, _, _, _, evalue, score, *_ = hits[0]
                scores.update(best_hit=target, best_score=float(score), best_evalue=float(evalue))
            name = f"{protein.original_name}_scores.json"
            drafts.append(MetricArtifact.draft(scores, name, parents=[protein]))
        return ArtifactResult(artifacts={"scores": drafts})


class TabulateProteins(OperationDefinition):
    """Put the proteins and their scores in one table, with the most hits first."""

    name = "tabulate_proteins"
    description = "Put the proteins and their scores in one table."
    execution: ExecutionConfig = ExecutionConfig(artifacts_per_unit="all")

    class InputRole(StrEnum):
        proteins = "proteins"

    class OutputRole(StrEnum):
        table = "table"

    inputs = {
        "proteins": InputSpec(artifact_type="data", hydrate=False, with_associated=("metric",))
    }
    outputs = {
        "table": OutputSpec(artifact_type="data", infer_lineage_from={"inputs": ["proteins"]})
    }

    def preprocess(self, inputs: PreprocessInput) -> dict[str, Any]:
        return {
            "rows": [
                scores.values
                for protein in inputs.input_artifacts["proteins"]
                for scores in inputs.associated_artifacts(protein, "metric")
            ]
        }

    def execute(self, inputs: ExecuteInput) -> None:
        with (inputs.execute_dir / "families.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            table.writeheader()
            table.writerows(sorted(inputs.inputs["rows"], key=lambda row: -row["hits"]))

    def postprocess(self, inputs: PostprocessInput) -> ArtifactResult:
        (file,) = inputs.file_outputs
        return ArtifactResult(
            artifacts={"table": [DataArtifact.draft(file.read_bytes(), file.name)]}
        )


def protein_families(
    pipeline: PipelineManager,
    queries: str | Path = QUERIES,
    database: str | Path = DATABASE,
    limit: int | None = None,
    min_hits: int = 10,
) -> None:
    """Tabulate the proteins that have at least `min_hits` relatives in a database."""
    ingested = pipeline.run(IngestProteins, [queries], {"limit": limit}, name="ingest")
    proteins = ingested.output("proteins")
    pipeline.run(SearchProtein, {"protein": proteins}, {"database": database}, name="search")
    criteria = [{"metric": "hits", "operator": "ge", "value": min_hits}]
    kept = pipeline.run(Filter, {"passthrough": proteins}, {"criteria": criteria}, name="keep")
    pipeline.run(TabulateProteins, {"proteins": kept.output("passthrough")}, name="tabulate")
