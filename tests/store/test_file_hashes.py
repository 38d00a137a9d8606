"""The `file_hashes` table saves reading an unchanged large input file again."""

import os
import time

import pytest

from artisan_dagster import (
    IngestData,
)
from artisan_dagster.core import identity


@pytest.mark.slow
def test_a_large_file_is_read_again_only_if_it_changed(new_pipeline, tmp_path, monkeypatch):
    path, reads, file_hash = tmp_path / "large.bin", [], identity.file_hash
    path.write_bytes(b"0" * (2 << 20))
    time.sleep(2.1)  # The times of a newer file are not trusted.
    monkeypatch.setattr(identity, "file_hash", lambda *a: reads.append(a) or file_hash(*a))

    def run():
        reads.clear()
        return new_pipeline().run(IngestData, [path]).artifacts("data"), len(reads)

    (first, first_reads), (second, second_reads) = run(), run()
    assert (first_reads > 0, second_reads, second.ids) == (True, 0, first.ids)
    original_stat = path.stat()
    with open(path, "r+b") as file:
        file.write(b"1")
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert run()[0][0].read_content()[:2] == b"10"
