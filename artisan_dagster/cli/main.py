"""Parses the command line.

Each command is a module of the same name with `add_arguments(parser)` and `main(options)`, which
returns the exit code. Only the selected module is imported, so that `--help` is fast.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from artisan_dagster.core.errors import ArtisanError

COMMANDS = {
    "init": "Create a working project.",
    "run": "Run a pipeline function.",
    "plan": "Show what a run would recompute, and why. It writes nothing.",
    "curate": "Run a recipe of row operators on JSONL, CSV or Parquet files.",
    "runs": "List the runs, newest first.",
    "status": "Show a run's steps, with its failures and their logs.",
    "lineage": "Trace an artifact back to its files, params and code, or forward.",
    "why": "Show what removed an item or a row, and at what value, or where it failed.",
    "diff": "Show what changed between two runs, and which items differ.",
    "metrics": "Show a run's metrics as a table.",
    "graph": "Draw a run's steps or artifacts.",
    "export": "Write out a step's files, the metrics, or the run as an RO-Crate.",
    "operators": "List, check and preview row operators, and allow or revoke plugins.",
    "serve": "Serve the Operators screen and its HTTP API on loopback.",
    "mcp": "Offer the row operators to an agent as MCP tools, over stdio.",
    "verify": "Check every hash and reference in a store.",
    "gc": "Evict older runs' content that can be recomputed. It previews unless --apply is given.",
    "delete": "Delete runs and their content. It previews unless --apply is given.",
    "engines": "Install or list the engines: Data-Juicer and Data Designer.",
}


def _add_store_option(parser: argparse.ArgumentParser, default: object) -> None:
    parser.add_argument(
        "--store",
        metavar="DIR",
        default=default,
        help="the Delta root (default: $ARTISAN_STORE, or runs/delta)",
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 for success, 1 for a reported failure, or 2 for an error."""
    width = max(map(len, COMMANDS))
    parser = argparse.ArgumentParser(
        prog="artisan",
        description="Run and examine pipelines over many items.",
        epilog="commands:\n"
        + "\n".join(f"  {name:{width}}  {text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_store_option(parser, os.environ.get("ARTISAN_STORE") or "runs/delta")
    # Unlike a name and a remainder, PARSER leaves a `--` for the command's own parser.
    parser.add_argument(
        "command",
        nargs=argparse.PARSER,
        choices=COMMANDS,
        metavar="COMMAND",
        help="one of those below; see artisan COMMAND --help",
    )
    global_options = parser.parse_args(argv)
    name, *rest = global_options.command

    command = import_module(f"artisan_dagster.cli.{name}")
    parser = argparse.ArgumentParser(prog=f"artisan {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    _add_store_option(parser, global_options.store)
    parser.add_argument("--json", action="store_true", help="print JSON")
    try:
        code: int = command.main(parser.parse_args(rest))
        sys.stdout.flush()
    except ArtisanError as error:
        print(f"artisan: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if name in ("run", "plan"):  # The user's code raised it, so show the traceback.
            raise
        print(f"artisan: {error}", file=sys.stderr)
        return 2
    return code
