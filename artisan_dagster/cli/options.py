"""The arguments that several commands share."""

import argparse

RUN_HELP = "a run id, its prefix or suffix, a pipeline name, or latest; add ~1 for the previous run"
ITEM_HELP = "an artifact name, a file name, a source path suffix, or an id prefix"


def add_run_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", help=f"{RUN_HELP} (default: latest)")


def add_limit_option(parser: argparse.ArgumentParser, noun: str, default: int | None = 10) -> None:
    """Add `--limit`. The argument 0 is parsed as None, meaning no limit."""

    def parse_limit(text: str) -> int | None:
        if int(text) < 0:
            raise ValueError(text)
        return int(text) or None

    parse_limit.__name__ = "count"  # argparse reports "invalid <name> value".
    help = f"the maximum number of {noun} to show, or 0 for all (default: {default or 0})"
    parser.add_argument("--limit", type=parse_limit, default=default, metavar="N", help=help)


def parse_step(text: str) -> int | str:
    """Parse a step number, or return a step name unchanged."""
    return int(text) if text.isdecimal() else text


def add_endpoints_option(parser: argparse.ArgumentParser) -> None:
    help = "a YAML file of model endpoints, by role (default: $ARTISAN_ENDPOINTS)"
    parser.add_argument("--endpoints", metavar="FILE", help=help)


def add_preview_options(parser: argparse.ArgumentParser) -> None:
    def parse_timeout(text: str) -> float:
        if not 0 < float(text) <= 3600:
            raise ValueError(text)
        return float(text)

    parse_timeout.__name__ = "seconds"  # argparse reports "invalid <name> value".
    help = "the preview timeout in seconds, at most 3600 (default: 60)"
    parser.add_argument(
        "--preview-seconds", type=parse_timeout, default=60.0, metavar="S", help=help
    )
    add_endpoints_option(parser)


def add_service_options(parser: argparse.ArgumentParser) -> None:
    """Add `--folder`, `--preview-seconds` and `--endpoints`."""
    help = "a directory that previews may read, in addition to the store; repeatable"
    parser.add_argument("--folder", action="append", default=[], metavar="DIR", help=help)
    add_preview_options(parser)
