"""Access control for the HTTP server: bearer tokens, and Host and Origin header checks."""

import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.service.messages import MAX_BODY_BYTES, Problem
from artisan_dagster.storage.locks import FileLock

Role = Literal["person", "agent"]

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_ERROR_CODES_BY_STATUS = {
    401: ("unauthorized",),
    403: (
        "agent_forbidden",
        "host_forbidden",
        "origin_forbidden",
        "path_forbidden",
        "operator_not_allowed",
    ),
    404: (
        "operator_not_found",
        "version_unavailable",
        "input_not_found",
        "preview_not_found",
        "entry_point_not_installed",
    ),
    409: ("operator_invalid_manifest", "manifest_mismatch", "allowlist_unreadable"),
    411: ("length_required",),
    413: ("body_too_large",),
    429: ("too_many_previews",),
    503: ("store_unavailable",),
}


def build_error_response(error: OperatorError, status: int | None = None) -> JSONResponse:
    """Return `error` as a JSON `Problem`. By default, `error.code` determines the HTTP status."""
    status = status or next(
        (s for s, codes in _ERROR_CODES_BY_STATUS.items() if error.code in codes), 422
    )
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(Problem.from_error(error).model_dump(mode="json"), status, headers)


@dataclass(frozen=True)
class AccessKeys:
    """`agent_token` persists in `token_file`. `person_key` exists only in this process's memory."""

    token_file: Path
    agent_token: str = field(repr=False)
    person_key: str = field(repr=False, default_factory=secrets.token_urlsafe)

    @classmethod
    def create(cls, directory: Path) -> Self:
        path = directory / "agent-token"
        with FileLock(path) as file:
            os.fchmod(file.descriptor, 0o600)
            if not path.read_text().strip():
                path.write_text(secrets.token_urlsafe() + "\n")
            return cls(path, path.read_text().strip())

    def authenticate_role(self, authorization: str) -> Role:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() == "bearer":
            if secrets.compare_digest(token.encode(), self.person_key.encode()):
                return "person"
            if secrets.compare_digest(token.encode(), self.agent_token.encode()):
                return "agent"
        raise OperatorError(
            "unauthorized",
            "Open the link that `artisan serve` printed, or send the agent's token as "
            "`Authorization: Bearer TOKEN`.",
        )


class AccessMiddleware:
    """Rejects a request before its body is read, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, credentials: AccessKeys) -> None:
        self.app, self.credentials = app, credentials

    def _check_request(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        name, _, port = host.rpartition(":")
        # Accept any port, because an SSH tunnel may change it. The name check blocks DNS rebinding.
        if (name if port.isdecimal() else host).lower() not in _LOOPBACK_HOSTS:
            raise OperatorError("host_forbidden", "The Host header must be 127.0.0.1 or localhost.")
        if headers.get("origin") not in (None, f"http://{host}"):
            raise OperatorError("origin_forbidden", "Cross-origin requests are not allowed.")
        if scope["path"].startswith("/api/"):
            scope["role"] = self.credentials.authenticate_role(headers.get("authorization", ""))
        if "transfer-encoding" in headers:
            raise OperatorError("length_required", "Send the body with a Content-Length header.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            message = f"The request body exceeds the limit of {MAX_BODY_BYTES:,} bytes."
            raise OperatorError("body_too_large", message)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self.app
        if scope["type"] == "http":
            try:
                self._check_request(scope)
            except OperatorError as error:
                app = build_error_response(error)
        await app(scope, receive, send_with_headers)
