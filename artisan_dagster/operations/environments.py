"""Where an operation's tool runs: on the host, in a virtual environment, in pixi or in a container."""

import csv
import io
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, SecretStr, model_validator

from artisan_dagster.core import identity
from artisan_dagster.core.errors import MissingFileError, format_choices
from artisan_dagster.core.redaction import mask_key_part, reveal_secret
from artisan_dagster.operations.settings import Settings

FileHasher = Callable[[Path], str | None]
"""Returns a file's content hash, or None if the file does not exist."""

KeyParts = dict[str, str | None]
"""Cache key components by label. None means a missing file."""

GPU_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_SYSTEM_PREFIXES = (
    "/bin/",
    "/dev/",
    "/etc/",
    "/lib",
    "/proc/",
    "/sbin/",
    "/sys/",
    "/usr/bin/",
    "/usr/lib/",
)


class EnvironmentSpec(Settings):
    """The base of all environments. `env` sets variables, and a `SecretStr` is never stored."""

    model_config = ConfigDict(hide_input_in_errors=True)

    launcher: ClassVar[str | None] = None

    env: dict[str, str | SecretStr] = Field(default_factory=dict)

    def wrap_command(self, cmd: Sequence[str], cwd: str | Path | None = None) -> list[str]:
        """Return the arguments that run `cmd` in this environment."""
        return list(cmd)

    def prepare_env(self) -> dict[str, str]:
        """Return the environment variables of the wrapped command."""
        return {**os.environ, **{name: reveal_secret(value) for name, value in self.env.items()}}

    def validate_environment(self) -> None:
        """Raise MissingFileError if a program or file that the environment needs is missing."""
        if self.launcher and not shutil.which(self.launcher, path=self.prepare_env().get("PATH")):
            raise MissingFileError(
                f"{self.launcher} is not on PATH. Install it, or choose another environment."
            )

    def find_host_file(self, program: str) -> Path | None:
        """Return the host path of `program`, or None if the environment provides it."""
        return Path(program) if os.path.isabs(program) else None

    def get_key_parts(self, hash_file: FileHasher) -> KeyParts:
        """Return the environment's cache key components."""
        return {
            f"env.{name}": value if isinstance(value, str) else mask_key_part(reveal_secret(value))
            for name, value in self.env.items()
        }


class LocalEnvironmentSpec(EnvironmentSpec):
    """The host, or a virtual environment on it, whose installed packages are in the cache key."""

    venv_path: Path | None = None

    def prepare_env(self) -> dict[str, str]:
        variables = super().prepare_env()
        if self.venv_path:
            venv = self.venv_path.absolute()
            variables.pop("PYTHONHOME", None)
            variables["VIRTUAL_ENV"] = str(venv)
            variables["PATH"] = os.pathsep.join([str(venv / "bin"), *os.get_exec_path(variables)])
        return variables

    def validate_environment(self) -> None:
        if self.venv_path and not (self.venv_path / "bin").is_dir():
            raise MissingFileError(
                f"venv_path {self.venv_path.absolute()} is not a virtual environment: it has no bin."
            )

    def find_host_file(self, program: str) -> Path:
        """Look up `program` on PATH. If it is not found, return it unchanged, as a relative path."""
        resolved = shutil.which(program, path=self.prepare_env().get("PATH"))
        return Path(os.path.abspath(resolved) if resolved else program)

    def get_key_parts(self, hash_file: FileHasher) -> KeyParts:
        parts = super().get_key_parts(hash_file)
        if venv := self.venv_path:
            metadata_paths = (
                *venv.glob("lib/*/site-packages/*-info"),
                *venv.glob("conda-meta/*.json"),
            )
            packages = identity.compute_digest(
                "packages", sorted(path.name for path in metadata_paths)
            )
            parts["venv packages"] = packages if (venv / "bin").is_dir() else None
        return parts


class PixiEnvironmentSpec(EnvironmentSpec):
    """An environment of a pixi workspace, exactly as its lock file specifies it.

    `manifest_path` is the manifest or its directory, by default the current directory.
    """

    launcher: ClassVar[str] = "pixi"

    pixi_environment: str = "default"
    manifest_path: Path | None = None

    def _get_manifest_path(self) -> Path:
        path = (self.manifest_path or Path()).absolute()
        if not path.is_dir():
            return path
        return path / ("pixi.toml" if (path / "pixi.toml").exists() else "pyproject.toml")

    def wrap_command(self, cmd: Sequence[str], cwd: str | Path | None = None) -> list[str]:
        options = [
            "--manifest-path",
            str(self._get_manifest_path()),
            "--environment",
            self.pixi_environment,
        ]
        return [self.launcher, "run", "--frozen", *options, "--executable", "--", *cmd]

    def validate_environment(self) -> None:
        super().validate_environment()
        for path in (self._get_manifest_path(), self._get_manifest_path().with_name("pixi.lock")):
            if not path.is_file():
                raise MissingFileError(
                    f"{path} does not exist. Set manifest_path, and run `pixi install` there."
                )

    def get_key_parts(self, hash_file: FileHasher) -> KeyParts:
        return super().get_key_parts(hash_file) | {
            "pixi_environment": self.pixi_environment,
            "manifest": hash_file(self._get_manifest_path()),
            "lock file": hash_file(self._get_manifest_path().with_name("pixi.lock")),
        }


class _ContainerSpec(EnvironmentSpec):
    """Mounts the working directory and a command's file arguments at their host paths."""

    image: str = Field(min_length=1, pattern="^[^-]")
    gpu: bool = False
    binds: list[tuple[Path, Path]] = Field(default_factory=list)

    def find_host_file(self, program: str) -> Path | None:
        is_user_path = os.path.isabs(program) and not program.startswith(_SYSTEM_PREFIXES)
        return Path(program) if is_user_path and os.path.isfile(program) else None

    def _build_mount_arguments(self, cmd: Sequence[str], directory: Path) -> list[str]:
        in_sandbox = (
            directory.name.endswith(("execute", "process")) and (directory / "../inputs").is_dir()
        )
        root = directory.parent if in_sandbox else directory
        mounts = {target: [f"source={source.absolute()}"] for source, target in self.binds}
        mounts.setdefault(root, [f"source={root}"])
        for file in filter(None, map(self.find_host_file, cmd)):
            if not any(map(file.is_relative_to, mounts)):
                mounts[file] = [f"source={file.resolve()}", "readonly"]
        arguments = []
        for target, fields in mounts.items():
            row = io.StringIO()  # Docker and Apptainer both parse a mount as a CSV row.
            csv.writer(row).writerow(["type=bind", f"destination={target}", *fields])
            arguments += ["--mount", row.getvalue().removesuffix("\r\n")]
        return arguments

    def validate_environment(self) -> None:
        super().validate_environment()
        for source, _ in self.binds:
            if not source.exists():
                raise MissingFileError(f"The bind source {source.absolute()} does not exist.")

    def get_key_parts(self, hash_file: FileHasher) -> KeyParts:
        binds = {f"bind {target}": str(source.absolute()) for source, target in self.binds}
        return (
            super().get_key_parts(hash_file) | binds | {"image": self.image, "gpu": str(self.gpu)}
        )


class DockerEnvironmentSpec(_ContainerSpec):
    """A Docker image. Only its name is in the cache key, so pin it with a version or a digest."""

    launcher: ClassVar[str] = "docker"

    def wrap_command(self, cmd: Sequence[str], cwd: str | Path | None = None) -> list[str]:
        directory = Path(cwd or "").absolute()
        options = ["--rm", "--init", "--user", f"{os.getuid()}:{os.getgid()}"]
        if self.gpu:
            devices = os.environ.get(GPU_DEVICES_VARIABLE)
            options += ["--gpus", f'"device={devices}"' if devices else "all"]
        for name in self.env:  # By name, so that no value appears in the process list.
            options += ["--env", name]
        options += [
            *self._build_mount_arguments(cmd, directory),
            "--workdir",
            str(directory),
            "--entrypoint",
            cmd[0],
        ]
        return [self.launcher, "run", *options, self.image, *cmd[1:]]


class ApptainerEnvironmentSpec(_ContainerSpec):
    """An Apptainer image. The cache key has a file's content hash, or a URI's or directory's name."""

    launcher: ClassVar[str] = "apptainer"

    def _get_image_path(self) -> Path | None:
        return None if "://" in self.image else Path(self.image).absolute()

    def wrap_command(self, cmd: Sequence[str], cwd: str | Path | None = None) -> list[str]:
        directory = Path(cwd or "").absolute()
        options = [
            "--cleanenv",
            "--no-eval",
            "--no-privs",
            *["--nv"] * self.gpu,
            *self._build_mount_arguments(cmd, directory),
        ]
        image = str(self._get_image_path() or self.image)
        return [self.launcher, "exec", *options, "--pwd", str(directory), image, *cmd]

    def prepare_env(self) -> dict[str, str]:
        variables = {name: reveal_secret(value) for name, value in self.env.items()}
        if GPU_DEVICES_VARIABLE in os.environ:
            variables.setdefault(GPU_DEVICES_VARIABLE, os.environ[GPU_DEVICES_VARIABLE])
        return {
            **os.environ,
            **{f"APPTAINERENV_{name}": value for name, value in variables.items()},
        }

    def validate_environment(self) -> None:
        super().validate_environment()
        if (file := self._get_image_path()) and not file.exists():
            raise MissingFileError(f"The image {file} does not exist.")

    def get_key_parts(self, hash_file: FileHasher) -> KeyParts:
        file = self._get_image_path()
        by_content = {"image": hash_file(file)} if file and not file.is_dir() else {}
        return super().get_key_parts(hash_file) | by_content


class Environments(Settings):
    """The environments that an operation can run its tool in, and the one that is `active`.

    Example:
        environments: Environments = Environments(
            apptainer=ApptainerEnvironmentSpec(image="images/hmmer.sif")
        )
        pipeline.run(Search, inputs=..., environment="apptainer")
    """

    active: Literal["local", "docker", "apptainer", "pixi"] = "local"
    local: LocalEnvironmentSpec = Field(
        default_factory=lambda: LocalEnvironmentSpec.model_construct()
    )
    docker: DockerEnvironmentSpec | None = None
    apptainer: ApptainerEnvironmentSpec | None = None
    pixi: PixiEnvironmentSpec | None = None

    @model_validator(mode="after")
    def _check_active(self) -> Self:
        if self.active not in self.available():
            raise ValueError(
                f"The environment {self.active!r} is not configured, as with environment="
                f"{{'active': {self.active!r}, {self.active!r}: {{...}}}}. "
                f"{format_choices(self.active, self.available()).removesuffix('.')}"
            )
        return self

    def available(self) -> list[str]:
        """Return the names of the configured environments."""
        return [name for name, spec in self if isinstance(spec, EnvironmentSpec)]

    def current(self) -> EnvironmentSpec:
        """Return the active environment."""
        spec: Any = getattr(self, self.active)
        return spec  # type: ignore[no-any-return]
