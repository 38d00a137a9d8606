"""`artisan init`."""

import argparse
import shlex
from pathlib import Path

from artisan_dagster.cli.printing import escape_unprintable, print_json
from artisan_dagster.core.errors import InputError, format_names

_TEMPLATE_DIRECTORY = Path(__file__).parent / "template"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="the project directory")


def main(options: argparse.Namespace) -> int:
    directory: Path = options.directory
    # The .template suffix stops Python, Git and linters from treating these as this package's files.
    files = {
        directory / source.relative_to(_TEMPLATE_DIRECTORY).with_suffix(""): source
        for source in sorted(_TEMPLATE_DIRECTORY.rglob("*.template"))
    }
    if existing_paths := [path for path in files if path.exists() or path.is_symlink()]:
        raise InputError(
            f"Nothing was written, because these exist: {format_names(existing_paths)}."
        )
    for path, source in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.read_bytes())
    if options.json:
        print_json({"path": directory, "files": list(files)})
    else:
        print(escape_unprintable(f"Created a project in {directory}. See its README.md. To start:"))
        print(escape_unprintable(f"  cd {shlex.quote(str(directory))}"))
        print("  artisan run operators/screen.py:screen\n  artisan why sample_a")
    return 0
