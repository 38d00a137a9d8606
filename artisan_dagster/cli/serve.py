"""`artisan serve`."""

import argparse
import asyncio
import signal
import socket
import sys

import uvicorn

from artisan_dagster.cli.options import add_service_options
from artisan_dagster.cli.printing import print_json
from artisan_dagster.core.errors import InputError
from artisan_dagster.rows.registry.screen_url import DEFAULT_PORT
from artisan_dagster.service.access import AccessKeys
from artisan_dagster.service.http import create_app
from artisan_dagster.service.operators import OperatorService


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_service_options(parser)
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        help=f"the port on 127.0.0.1, or 0 for a free one (default: {DEFAULT_PORT})",
    )
    parser.add_argument(
        "--show-key",
        action="store_true",
        help="print the person's key even if the output is not a terminal",
    )


class _Server(uvicorn.Server):
    """Cancels previews before it drains open requests, which may be waiting for those previews."""

    service: OperatorService

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self.service.close)
        await super().shutdown(sockets)


def _open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = str(error).rstrip(".")
        raise InputError(f"Cannot listen on port {port}: {cause}. Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _print_access_details(options: argparse.Namespace, url: str, credentials: AccessKeys) -> None:
    # Redirected output often ends up in a log, or is read by the agent that started the server.
    key = credentials.person_key if options.show_key or sys.stdout.isatty() else None
    if options.json:
        print_json({"url": url, "person_key": key, "agent_token_file": credentials.token_file})
    else:
        print(f"Operators screen: {url}/#key={key}" if key else f"Operators screen: {url}/")
        print(
            "  That link can change the allowlist. Keep it to yourself."
            if key
            else "  The output is not a terminal, so your key is withheld (see --show-key). The "
            "agent's token\n  also opens the screen, but cannot change the allowlist."
        )
        print(f"Agent's token: in {credentials.token_file}")
        print(f"Previews may read: {', '.join([options.store, *options.folder])}")
    sys.stdout.flush()


def main(options: argparse.Namespace) -> int:
    with (
        _open_listener(options.port) as listener,
        OperatorService(
            options.store, options.folder, options.preview_seconds, options.endpoints
        ) as service,
    ):
        credentials = AccessKeys.create(service.roots.create_private_directory())
        config = uvicorn.Config(
            create_app(service, credentials),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=5,
        )
        # Uvicorn re-raises the signal after it stops. `SystemExit` frees the workers' semaphores.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        service.prestart_worker()
        _print_access_details(options, f"http://127.0.0.1:{listener.getsockname()[1]}", credentials)
        server = _Server(config)
        server.service = service
        server.run([listener])
    return 0
