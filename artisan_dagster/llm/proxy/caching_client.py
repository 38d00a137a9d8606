"""Serves each request of a step from the response cache, or else from the upstream server."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from artisan_dagster.core import identity
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.llm.endpoints import Endpoint
from artisan_dagster.llm.proxy.response_parsing import (
    CHAT,
    PATHS,
    EndpointError,
    Reply,
    parse_reply,
)
from artisan_dagster.llm.proxy.upstream import Exchange, UpstreamClient
from artisan_dagster.llm.response_cache import RequestRecord, ResponseCache

RowIdentity = tuple[str, int]
"""A row's key and occurrence."""


@dataclass(frozen=True, kw_only=True)
class RequestOrigin:
    """The operator and step that send requests. `batch` identifies a request that has no row."""

    operator: str
    step_id: str | None
    step_name: str | None
    batch: str


class CachingClient:
    """Runs in the model proxy's event loop. After the first `failure`, it sends no more requests."""

    def __init__(
        self,
        endpoint: Endpoint,
        upstream: UpstreamClient,
        cache: ResponseCache | None,
        origin: RequestOrigin,
    ) -> None:
        self._endpoint, self._upstream, self._cache = endpoint, upstream, cache
        self._origin = origin
        self._request_counts: Counter[str] = Counter()
        self._pending: set[asyncio.Task[Reply | None]] = set()
        self.completed_count = 0
        self.failure: OperatorError | None = None

    async def send_request(
        self, path: str, row: RowIdentity | None, body: Mapping[str, Any]
    ) -> Reply | None:
        """Return the reply, or None after a failure. It is cached even if the caller is cancelled."""
        task = asyncio.create_task(self._resolve_or_fail(path, row, body))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        return await asyncio.shield(task)

    async def drain(self) -> None:
        """Stop sending requests, and wait for those in flight."""
        self._upstream.stopped.set()
        await asyncio.gather(*self._pending)

    def record_failure(
        self, code: str, message: str, details: Mapping[str, Any] | None = None
    ) -> None:
        self.failure = self.failure or OperatorError(code, message, details)
        self._upstream.stopped.set()

    async def _resolve_or_fail(
        self, path: str, row: RowIdentity | None, body: Mapping[str, Any]
    ) -> Reply | None:
        try:
            return await self._resolve_request(path, row, body)
        except Exception as error:  # Such as a full disk, after which replies would be lost.
            self.record_failure("relay_failed", f"{type(error).__name__}: {error}")
            return None

    async def _resolve_request(
        self, path: str, row: RowIdentity | None, body: Mapping[str, Any]
    ) -> Reply | None:
        endpoint, cache = self._endpoint, self._cache
        if conflict := self._find_conflict(path, body):
            self.record_failure("relay_override_conflict", f"{self._origin.operator} {conflict}.")
        if self.failure:
            return None
        body = {**endpoint.extra_body, **body, "model": endpoint.model}
        content_digest = identity.compute_digest(
            "ask", path, row or self._origin.batch, identity.encode_canonical_json(body)
        )
        # Repeating an identical request draws another sample, so each repeat has its own digest.
        request = identity.compute_digest(
            "request", content_digest, self._request_counts[content_digest]
        )
        self._request_counts[content_digest] += 1

        cached = parse_reply(path, cache.get_reply(request)) if cache else None
        if cached:
            exchange = Exchange(cached)
        elif path == CHAT and _is_blank(body["messages"]):
            exchange = Exchange(Reply(refusal="empty_prompt", message="The prompt is empty."))
        else:
            exchange = await self._upstream.send(path, body)
        if isinstance(result := exchange.result, EndpointError):
            self._record_endpoint_error(result, row, exchange.status)
        if cache and (result or exchange.attempts):
            cache.append(
                self._build_record(path, row, request, exchange, reused=cached is not None)
            )
            if exchange.attempts:
                await asyncio.to_thread(cache.sync)
        self.completed_count += isinstance(result, Reply)
        return result if isinstance(result, Reply) else None

    def _find_conflict(self, path: str, body: Mapping[str, Any]) -> str | None:
        if path not in PATHS:
            return f"called {path!r}, but the model proxy serves only {', '.join(PATHS)}"
        if body.get("model", self._endpoint.model) != self._endpoint.model:
            return f"requested the model {body['model']!r} instead of ctx.endpoint.model"
        if body.get("stream"):
            return "requested a stream, but the model proxy supports only complete replies"
        messages = body.get("messages")
        is_valid = isinstance(messages, list) and all(
            isinstance(message, dict) for message in messages
        )
        return (
            "sent a chat request without a list of messages"
            if path == CHAT and not is_valid
            else None
        )

    def _record_endpoint_error(
        self, error: EndpointError, row: RowIdentity | None, status: int | None
    ) -> None:
        endpoint, details = self._endpoint, dict[str, Any](status=status)
        message = f"The server of {endpoint.model!r} at {endpoint.base_url} {error.message}"
        if row:
            message += f" The request was for the row {row[0][:12]}."
            details |= {"row_key": row[0], "occurrence": row[1]}
        if self._cache:
            message += (
                " Completed replies are cached, so a rerun sends only the remaining requests."
            )
        self.record_failure(error.code, message, details)

    def _build_record(
        self, path: str, row: RowIdentity | None, request: str, exchange: Exchange, *, reused: bool
    ) -> RequestRecord:
        record = RequestRecord(
            step_id=self._origin.step_id,
            step_name=self._origin.step_name,
            operator=self._origin.operator,
            row_key=row[0] if row else None,
            occurrence=row[1] if row else None,
            outcome="failed",
            model=self._endpoint.model,
            path=path,
            status=exchange.status,
            attempts=exchange.attempts,
            latency_seconds=round(exchange.seconds, 4) if exchange.attempts else None,
            request=request,
        )
        result = exchange.result or EndpointError(
            "relay_stopped", "The proxy stopped between attempts."
        )
        record.reason = result.message
        if isinstance(result, EndpointError):
            record.reason_code = result.code
            return record
        record.outcome = "reused" if reused else "refused" if result.refusal else "answered"
        record.reason_code, record.finish_reason = result.refusal, result.finish_reason
        if result.body and not reused:
            record.reply = msgspec.Raw(msgspec.json.encode(result.body))
            if isinstance(usage := result.body.get("usage"), dict):
                counts = {name: count for name, count in usage.items() if type(count) is int}
                record.prompt_tokens = counts.get("prompt_tokens")
                record.completion_tokens = counts.get("completion_tokens")
        return record


def _is_blank(messages: list[dict[str, Any]]) -> bool:
    """Return whether the last message is empty or whitespace-only text."""
    content = messages[-1].get("content") if messages else ""
    return isinstance(content, str) and not content.strip()
