"""Sends requests to an endpoint, with its API key, a concurrency limit and retries."""

import asyncio
import json
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from artisan_dagster.core.redaction import redact_text, register_secrets
from artisan_dagster.llm.credentials import Credentials
from artisan_dagster.llm.endpoints import Endpoint
from artisan_dagster.llm.proxy.response_parsing import (
    EndpointError,
    Reply,
    classify_error_response,
    parse_error,
    parse_reply,
    parse_retry_after,
)

_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0
_MAX_RETRY_AFTER_SECONDS = 300.0
_CONNECT_TIMEOUT_SECONDS = 20
_MAX_ERROR_TEXT_LENGTH = 500


@dataclass(frozen=True)
class Exchange:
    """A request's last attempt. `result` is None if the proxy stopped before it completed."""

    result: Reply | EndpointError | None
    status: int | None = None
    attempts: int = 0
    seconds: float = 0.0


class UpstreamClient:
    """The server-facing side of the model proxy. It runs in the proxy's event loop."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials) -> None:
        self._endpoint, self._credentials = endpoint, credentials
        self.stopped = asyncio.Event()
        self._semaphore = asyncio.Semaphore(endpoint.max_parallel)
        self._paused_until, self._reply_count = 0.0, 0
        url = urlsplit(endpoint.base_url)
        # A network proxy only tunnels https, but could read the API key in an http request.
        use_https_proxy = url.scheme == "https" and not proxy_bypass(url.netloc)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(
                endpoint.timeout_seconds, sock_connect=_CONNECT_TIMEOUT_SECONDS
            ),
            proxy=_get_https_proxy() if use_https_proxy else None,
        )

    async def send(self, path: str, body: Mapping[str, Any]) -> Exchange:
        """Retry until a reply or a permanent error, which also stops all other requests."""
        async with self._semaphore:
            exchange, failure_count, retry_time = Exchange(None), 0, 0.0
            previous_reply_count = self._reply_count
            while await self._wait_for_retry(retry_time):
                start_time = time.monotonic()
                status, result, retry_after = await self._send_once(path, body)
                now, attempts = time.monotonic(), exchange.attempts + 1
                if isinstance(result, Reply):
                    self._reply_count += 1
                    return Exchange(result, status, attempts, now - start_time)
                # A 429 does not count against max_attempts while other requests succeed.
                failure_count = (
                    1
                    if status == 429 and self._reply_count > previous_reply_count
                    else failure_count + 1
                )
                previous_reply_count = self._reply_count
                if permanent_error := self._get_permanent_error(result, failure_count, retry_after):
                    self.stopped.set()
                    return Exchange(permanent_error, status, attempts, now - start_time)
                exchange = Exchange(None, status, attempts, now - start_time)
                backoff = min(
                    _INITIAL_BACKOFF_SECONDS * 2 ** min(failure_count - 1, 10), _MAX_BACKOFF_SECONDS
                )
                retry_time = now + (retry_after or backoff * random.uniform(0.75, 1))
                if retry_after:  # Retry-After applies to all requests, not only this one.
                    self._paused_until = max(self._paused_until, retry_time)
            return exchange

    def _get_permanent_error(
        self, error: EndpointError, failure_count: int, retry_after: float | None
    ) -> EndpointError | None:
        if not error.retryable:
            return error
        if retry_after and retry_after > _MAX_RETRY_AFTER_SECONDS:
            return EndpointError(
                error.code, f"{error.message} Retry-After is {retry_after:,.0f} s."
            )
        if failure_count >= self._endpoint.max_attempts:
            return EndpointError(error.code, f"{error.message} That was attempt {failure_count}.")
        return None

    async def _wait_for_retry(self, retry_time: float) -> bool:
        """Sleep until `retry_time` and the end of any Retry-After pause. Return False if stopped."""
        while not self.stopped.is_set():
            if (remaining := max(retry_time, self._paused_until) - time.monotonic()) <= 0:
                return True
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopped.wait(), remaining)
        return False

    async def _send_once(
        self, path: str, body: Mapping[str, Any]
    ) -> tuple[int | None, Reply | EndpointError, float | None]:
        try:
            async with self.session.post(
                f"{self._endpoint.base_url}/{path}",
                json=body,
                headers=self._credentials.build_headers(),
                allow_redirects=False,
            ) as response:
                text = (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"did not answer: {self._sanitize_error_text(str(error) or 'it timed out')}"
            retryable = not isinstance(error, aiohttp.ClientSSLError)
            return None, EndpointError("endpoint_unavailable", message, retryable), None
        status, payload = response.status, self._credentials.mask_json(_decode_json(text))
        if status < 300 and (reply := parse_reply(path, payload)):
            return status, reply, None
        codes, error_text = parse_error(payload)
        error_text = error_text or (text if payload is None else json.dumps(payload))
        error_text = response.headers.get("Location") or error_text or response.reason or ""
        return (
            status,
            classify_error_response(status, codes, self._sanitize_error_text(error_text), body),
            parse_retry_after(response.headers),
        )

    def _sanitize_error_text(self, text: str) -> str:
        # Truncate after masking, because a truncated key would not match.
        redacted = redact_text(self._credentials.mask_text(text))
        return " ".join(redacted.split())[:_MAX_ERROR_TEXT_LENGTH].rstrip(".") + "."


def _get_https_proxy() -> str | None:
    """Return the proxy's URL. As in curl, one without a scheme is an HTTP proxy."""
    if not (proxy := getproxies().get("https")):
        return None
    register_secrets({"https_proxy": proxy})
    return proxy if "://" in proxy else f"http://{proxy}"


def _decode_json(text: str) -> Any:
    """Parse JSON, or return None. A lone surrogate, as in a truncated reply, becomes `?`."""
    with suppress(ValueError, RecursionError):
        normalized = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
        return json.loads(normalized.encode(errors="replace"))
    return None
