"""The external program that an operation runs."""

import os
from pathlib import Path

from artisan_dagster.core.errors import MissingFileError
from artisan_dagster.operations.environments import (
    EnvironmentSpec,
    FileHasher,
    KeyParts,
    LocalEnvironmentSpec,
)
from artisan_dagster.operations.settings import Settings


class ToolSpec(Settings):
    """A program, or a script and its interpreter. Their content hashes are in the cache key.

    Example:
        tool: ToolSpec = ToolSpec(executable="samtools", subcommand="sort")

        def execute(self, inputs):
            command = [*self.tool.parts(), "-o", "sorted.bam", inputs.inputs["reads"]]
            run_command(self.environments.current(), command, cwd=inputs.execute_dir)
    """

    executable: str | Path
    interpreter: str | Path | None = None
    subcommand: str | None = None

    def _get_programs(self) -> dict[str, str]:
        """Return the programs by label. Paths are absolute, because a tool runs in another directory."""
        programs = {}
        for label, program in (("interpreter", self.interpreter), ("executable", self.executable)):
            if program is not None:
                is_script = label == "executable" and self.interpreter is not None
                is_path = is_script or isinstance(program, Path) or os.sep in program
                programs[label] = os.path.abspath(program) if is_path else str(program)
        return programs

    def parts(self) -> list[str]:
        """Return the arguments that every command of this tool starts with."""
        return [*self._get_programs().values(), *filter(None, [self.subcommand])]

    def validate_tool(self, environment: EnvironmentSpec | None = None) -> None:
        """Raise MissingFileError unless the tool can be started. Images are not inspected."""
        environment = environment or LocalEnvironmentSpec()
        for index, (label, program) in enumerate(self._get_programs().items()):
            file = environment.find_host_file(program)
            if file is None:
                continue
            if not file.is_absolute():
                problem = "is not on PATH"
            elif not file.is_file():
                problem = "does not exist"
            elif index == 0 and not os.access(file, os.X_OK):
                problem = "is not executable"
            else:
                continue
            raise MissingFileError(
                f"The tool's {label} {program!r} {problem}. Install it, or set another with "
                f"tool={{{label!r}: ...}}."
            )

    def get_key_parts(self, environment: EnvironmentSpec, hash_file: FileHasher) -> KeyParts:
        """Return the tool's cache key components."""
        # Some programs behave differently depending on argv[0].
        parts: KeyParts = {"name": Path(self.executable).name}
        for label, program in self._get_programs().items():
            file = environment.find_host_file(program)
            if file is None:
                parts[label] = program
            else:
                parts[label] = hash_file(file) if file.is_absolute() else None
        return parts | ({"subcommand": self.subcommand} if self.subcommand else {})
