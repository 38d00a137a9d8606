"""Reports a failed write, such as one to a full disk, as a `StoreError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from artisan_dagster.core.errors import ArtisanError, StoreError


@contextmanager
def convert_disk_errors(directory: Path) -> Iterator[None]:
    """Convert an `OSError` to a `StoreError` that names `directory`, and so the affected disk."""
    try:
        yield
    except ArtisanError:
        raise
    except OSError as error:
        raise StoreError(
            f"Cannot write to {directory}: {error}. Nothing committed was changed."
        ) from error
