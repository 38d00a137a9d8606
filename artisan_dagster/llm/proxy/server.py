"""The operator-facing side of the model proxy: an OpenAI-compatible server on a loopback port."""

import re
import secrets
from typing import Any

from aiohttp import web

from artisan_dagster.llm.proxy.caching_client import CachingClient, RowIdentity
from artisan_dagster.llm.proxy.response_parsing import Reply, extract_text

ROW_HEADER = "X-Artisan-Row"

_MAX_REQUEST_BYTES = 64 << 20
_ROW_PATTERN = r"([0-9a-f]{64}):(\d{1,10})"


class ProxyServer:
    """Accepts only its `token`. `marked_replies` has the reply for each request with a row marker.

    A marker is valid only at the start of the last message, and only with this server's random
    tag, which no row, template or model sees. A row's text therefore cannot forge one.
    """

    def __init__(self, client: CachingClient) -> None:
        self.token, self._tag = secrets.token_urlsafe(32), secrets.token_hex(16)
        self.marked_replies: dict[RowIdentity, Reply] = {}
        self._client = client
        self._marker_pattern = re.compile(rf"<{self._tag}:{_ROW_PATTERN}>")
        application = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle_request)
        self.runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)

    async def listen(self) -> str:
        """Listen on a free port, and return the base URL."""
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, backlog=1024).start()
        return "http://{}:{}/v1".format(*self.runner.addresses[0])

    def format_marker(self, row: RowIdentity) -> str:
        return "<{}:{}:{}>".format(self._tag, *row)

    async def _handle_request(self, request: web.Request) -> web.Response:
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(authorization, f"Bearer {self.token}".encode()):
            return _build_error_response(
                401, "invalid_token", "The model proxy accepts only its step's token."
            )
        try:
            body = await request.json()
            marked_row = self._strip_marker(body)
            row = marked_row or _parse_row_header(request.headers.get(ROW_HEADER))
        except (ValueError, web.HTTPRequestEntityTooLarge) as error:
            self._client.record_failure(
                "relay_failed", f"The model proxy cannot parse a request: {error}"
            )
            return _build_error_response(400, "relay_failed", str(error))
        reply = await self._client.send_request(request.path.removeprefix("/v1/"), row, body)
        if reply is None:
            failure = self._client.failure
            # Clients retry a 5xx response, but the proxy has already retried.
            return _build_error_response(
                400, failure.code if failure else "relay_stopped", str(failure or "Stopped.")
            )
        if marked_row:
            self.marked_replies[marked_row] = reply
        if reply.body is None:
            return _build_error_response(400, reply.refusal, reply.message)
        return web.json_response(reply.body)

    def _strip_marker(self, body: Any) -> RowIdentity | None:
        """Remove the row marker from `body`, and return the row that it identifies."""
        if not isinstance(body, dict):
            raise ValueError("its body is not a JSON object.")
        messages, row = body.get("messages"), None
        if isinstance(messages, list) and messages and isinstance(last := messages[-1], dict):
            for message in messages:
                _flatten_content(message)
            content = last.get("content")
            if isinstance(content, str) and (row_match := self._marker_pattern.match(content)):
                last["content"], row = content[row_match.end() :], (row_match[1], int(row_match[2]))
        if self._tag in repr(body):
            raise ValueError("a row marker must occur once, at the start of the last message.")
        return row


def _flatten_content(message: Any) -> None:
    """Convert content with a single text part to a string, which every server accepts."""
    match message:
        case {"content": [{"type": "text", "text": str(), **other_fields}]} if not other_fields:
            message["content"] = extract_text(message["content"])


def _parse_row_header(header: str | None) -> RowIdentity | None:
    if header is None:
        return None
    if not (row_match := re.fullmatch(_ROW_PATTERN, header)):
        raise ValueError(f"{ROW_HEADER} must be a value returned by ctx.endpoint.headers.")
    return row_match[1], int(row_match[2])


def _build_error_response(status: int, code: str | None, message: str | None) -> web.Response:
    return web.json_response({"error": {"code": code, "message": message}}, status=status)
