"""`artisan engines`."""

import argparse
import os
import sys
from typing import Any

from artisan_dagster.cli.printing import escape_unprintable, print_json, print_table
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.operators.engines.environments import (
    ENGINES,
    Engine,
    find_environment,
    install_engine,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    list_parser = actions.add_parser("list", help="list each engine's status and interpreter")
    install_parser = actions.add_parser("install", help="create an engine's pinned environment")
    install_parser.add_argument(
        "names", nargs="+", choices=ENGINES, metavar="NAME", help=" or ".join(ENGINES)
    )
    install_parser.add_argument(
        "--force", action="store_true", help="replace an environment that exists"
    )
    for action in (list_parser, install_parser):
        action.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )


def main(options: argparse.Namespace) -> int:
    installing = options.action == "install"
    engines = [ENGINES[name] for name in (options.names if installing else ENGINES)]
    for engine in engines if installing else ():
        install_engine(engine, force=options.force)
        if os.environ.get(engine.environment_variable):
            print(
                f"{engine.environment_variable} is set, so {engine.install_directory} is not used.",
                file=sys.stderr,
            )
    states = [_get_engine_state(engine) for engine in engines]
    if options.json:
        print_json(states)
        return 0
    header = ["name", "library", "version", "ready", "python"]
    display_states = ({**state, "ready": "yes" if state["ready"] else "no"} for state in states)
    print_table(header, ([state[column] for column in header] for state in display_states))
    for state in states:
        if state["error"]:
            print(escape_unprintable(state["error"]))
    return 0


def _get_engine_state(engine: Engine) -> dict[str, Any]:
    state = {"name": engine.name, "library": engine.distribution, "version": engine.version}
    try:
        return {
            **state,
            "ready": True,
            "python": str(find_environment(engine).python),
            "error": None,
        }
    except OperatorError as error:
        return {**state, "ready": False, "python": None, "error": error.message}
