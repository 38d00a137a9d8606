"""`artisan mcp`."""

import argparse

from artisan_dagster.cli.options import add_service_options
from artisan_dagster.service.mcp import create_server
from artisan_dagster.service.operators import OperatorService


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_service_options(parser)


def main(options: argparse.Namespace) -> int:
    with OperatorService(
        options.store, options.folder, options.preview_seconds, options.endpoints
    ) as service:
        create_server(service).run()
    return 0
