"""Confines the service's file reads to the store and the `--folder` directories."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from artisan_dagster.core.errors import MissingFileError
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.registry.allowlist import get_operators_directory
from artisan_dagster.store.layout import StrPath, resolve_local_path


@dataclass(frozen=True)
class AllowedRoots:
    """The readable paths: `store`, except the service's private files, and `directories`."""

    store: Path
    directories: tuple[Path, ...]

    @classmethod
    def from_paths(cls, delta_root: StrPath, directories: Iterable[StrPath]) -> Self:
        resolved = tuple(
            dict.fromkeys(Path(directory).expanduser().resolve() for directory in directories)
        )
        for directory in resolved:
            if not directory.is_dir():
                raise MissingFileError(f"{directory} is not a directory.")
        return cls(resolve_local_path(delta_root), resolved)

    @property
    def private_directory(self) -> Path:
        """This user's directory for the agent's token and for previews, which contain row text."""
        return get_operators_directory(self.store) / f"uid-{os.getuid()}"

    def create_private_directory(self) -> Path:
        self.private_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.private_directory

    def contains_path(self, path: StrPath) -> bool:
        """Return whether `path` is inside, however a reader resolves `~`, or `..` after a symlink."""
        try:
            forms = (path, os.path.abspath(path), os.path.expanduser(path))
            targets = {Path(os.path.realpath(form)) for form in forms}
        except ValueError:  # A null character, or a lone surrogate.
            return False
        service_directory = get_operators_directory(self.store)
        return all(
            any(map(target.is_relative_to, (self.store, *self.directories)))
            and not target.is_relative_to(service_directory)
            for target in targets
        )

    def confine_path(self, path: StrPath) -> Path:
        """Reject a `path` outside the roots. The error does not reveal whether it exists."""
        if not self.contains_path(path):
            raise OperatorError(
                "path_forbidden",
                f"{os.fspath(path)!r} is outside the store and the --folder directories. To read "
                "it, start the server with --folder set to a directory that contains it.",
                {"folders": [str(directory) for directory in self.directories]},
            )
        return Path(os.path.abspath(path))

    def confine_tree(self, path: StrPath) -> None:
        """Reject a `path` outside the roots, or a directory with a symlink that leads outside."""
        pending, seen = [self.confine_path(path)], set()
        while pending:
            if (
                os.path.isdir(directory := pending.pop())
                and (real := directory.resolve()) not in seen
            ):
                seen.add(real)
                pending += map(self.confine_path, directory.iterdir())

    def iter_files(self) -> Iterator[tuple[str, Path]]:
        """Yield `(label, path)` for the files under `directories`.

        Skip hidden entries, the store and symlinks that lead outside. A label starts with the name
        of its root directory.
        """
        for root in self.directories:
            for directory, subdirectories, names in os.walk(root):
                subdirectories[:] = sorted(
                    name
                    for name in subdirectories
                    if name[0] != "." and Path(directory, name) != self.store
                )
                for path in (Path(directory, name) for name in sorted(names) if name[0] != "."):
                    if not path.is_symlink() or self.contains_path(path):
                        yield str(path.relative_to(root.parent)), path
