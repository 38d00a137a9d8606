"""The entry point of an engine process. It runs in the engine's environment, without this package.

    python host.py ADAPTER_DIRECTORY SOCKET_FD TABLE_FD

ADAPTER_DIRECTORY contains adapter.py. A request is one line of JSON on the socket:
`{"action", "arguments", "table"}`. The action is a function of the adapter, called as
`action(table, **arguments)`, which returns `(table, value)`. The response is also one line:
`{"value", "table"}`, or `{"error", "traceback"}`. In both, "table" is true if the file TABLE_FD
contains an Arrow IPC stream. Only one process uses that file at a time.
"""

import faulthandler
import importlib
import json
import socket
import sys
import traceback
from typing import Any

import pyarrow as pa


def write_table(descriptor: int, table: "pa.Table") -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.seek(0)
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)


def read_table(descriptor: int) -> "pa.Table":
    """Read up to the end-of-stream marker. Any bytes after it are left from an earlier table."""
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return pa.ipc.open_stream(file).read_all()


def main(adapter_directory: str, socket_fd: int, table_fd: int) -> None:
    faulthandler.enable()
    sys.path.append(adapter_directory)
    adapter = importlib.import_module("adapter")
    with socket.socket(fileno=socket_fd) as peer:
        peer.setblocking(True)
        for line in peer.makefile("rb"):
            peer.sendall(f"{_handle_request(adapter, json.loads(line), table_fd)}\n".encode())


def _handle_request(adapter: Any, request: dict[str, Any], table_fd: int) -> str:
    try:
        input_table = read_table(table_fd) if request["table"] else None
        table, value = getattr(adapter, request["action"])(input_table, **request["arguments"])
        if table is not None:
            write_table(table_fd, table)
        return json.dumps({"value": value, "table": table is not None})
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return json.dumps({"error": message, "traceback": traceback.format_exc()})


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
