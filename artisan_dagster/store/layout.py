"""The paths below `delta_root`, and the marker file that records the store's format version."""

import errno
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from artisan_dagster.core.errors import StoreError
from artisan_dagster.store.schemas import FORMAT_VERSION

StrPath = str | os.PathLike[str]


def resolve_local_path(path: StrPath) -> Path:
    if "://" in str(path):
        raise StoreError(f"{path} is a URL. A store needs a local or mounted directory.")
    return Path(path).expanduser().resolve()


@dataclass(frozen=True)
class Layout:
    """The paths of one store."""

    root: Path

    @property
    def marker(self) -> Path:
        return self.root / "store.json"

    @property
    def lock(self) -> Path:
        return self.root / "store.lock"

    @property
    def staging(self) -> Path:
        return self.root / "staging"

    @property
    def quarantine(self) -> Path:
        return self.staging / "quarantine"

    @property
    def held(self) -> Path:
        return self.staging / "held"

    def read_marker(self) -> dict[str, Any]:
        try:
            marker: dict[str, Any] = json.loads(self.marker.read_bytes())
            version = marker["format_version"]
        except FileNotFoundError:
            raise StoreError(f"There is no store at {self.root}: it has no store.json.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StoreError(f"Cannot read {self.marker}: {error!r}.") from error
        if version != FORMAT_VERSION:
            raise StoreError(
                f"The store at {self.root} has format version {version}, and this release reads "
                f"version {FORMAT_VERSION}. Upgrade artisan-dagster."
            )
        return marker

    def write_marker(self, marker: dict[str, Any]) -> None:
        partial = self.marker.with_suffix(".partial")
        partial.write_text(json.dumps(marker | {"format_version": FORMAT_VERSION}, indent=2) + "\n")
        partial.replace(self.marker)

    def check_hard_links(self) -> None:
        """Raise StoreError if the filesystem lacks hard links, which Delta needs to commit."""
        probe = self.root / f".probe-{os.urandom(6).hex()}"
        try:
            os.link(self.lock, probe)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise StoreError(
                f"The filesystem of {self.root} refuses hard links ({error.strerror}), which Delta "
                "needs to commit safely. Put delta_root on a local disk, NFS or Lustre, and not on "
                "FAT, SMB or a mounted bucket."
            ) from error
        probe.unlink()
