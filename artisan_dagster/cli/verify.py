"""`artisan verify`."""

import argparse

from artisan_dagster.cli.printing import escape_unprintable, print_json
from artisan_dagster.store.verify import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(options: argparse.Namespace) -> int:
    report = verify(options.store)
    if options.json:
        print_json({"ok": report.ok, "problems": report.problems, "rows": report.rows})
    elif report.ok:
        counts = ", ".join(
            f"{report.rows[name]:,} {name}"
            for name in ("artifacts", "blobs", "executions", "steps")
        )
        print(f"The store is sound: {counts}.")
    else:
        print(
            "The store is damaged.",
            *(f"- {escape_unprintable(line)}" for line in report.problems),
            sep="\n",
        )
    return 0 if report.ok else 1
