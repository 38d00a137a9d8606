"""Classifies a response as an answer, a refusal of one row, or a retryable or permanent error.

Only an error known to be caused by the row is a refusal. No other error may drop a row.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

CHAT, COMPLETIONS, EMBEDDINGS = PATHS = ("chat/completions", "completions", "embeddings")

_REFUSALS_BY_ERROR_CODE = {
    "context_length_exceeded": "context_overflow",
    "exceed_context_size_error": "context_overflow",
    "string_above_max_length": "context_overflow",
    "content_filter": "content_filter",
    "content_policy_violation": "content_filter",
    "invalid_prompt": "content_filter",
}
_OVERFLOW_PATTERN = re.compile(
    r"maximum (?:context|model) length (?:is|of) (\d+)"
    r"|longer than the model's context length \((\d+)"
    r"|prompt is too long: \d+ tokens > (\d+)"
    r"|exceeds the maximum number of tokens allowed \((\d+)"
    r"|`max_new_tokens` must be <= (\d+)"
    r"|exceeds the available context size(?: \((\d+))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reply:
    """The result of one request.

    `refusal` is None, or the reason why this row has no text: `context_overflow`, `content_filter`,
    `request_too_large`, `empty_prompt` or `empty_reply`. `message` is the server's explanation.
    `body` is the server's JSON, if the model ran.
    """

    text: str | None = None
    refusal: str | None = None
    message: str | None = None
    finish_reason: str | None = None
    body: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class EndpointError:
    """An endpoint error, returned as a value. The request is sent again if it is `retryable`."""

    code: str
    message: str
    retryable: bool = False


def parse_reply(path: str, body: Any) -> Reply | None:
    """Parse the body of a 2xx response. Return None if it contains no valid result."""
    if not isinstance(body, dict) or body.get("error"):
        return None
    items = body.get("data" if path == EMBEDDINGS else "choices")
    if not (isinstance(items, list) and items and isinstance(first := items[0], dict)):
        return None
    if path == EMBEDDINGS:
        return Reply(body=body)
    message = first.get("message") if path == CHAT else {"content": first.get("text")}
    finish_reason = first.get("finish_reason") and str(first["finish_reason"])
    if not isinstance(message, dict) or finish_reason in ("error", "abort"):
        return None
    text = extract_text(message.get("content"))
    if finish_reason == "content_filter" or message.get("refusal"):
        error_text = str(message.get("refusal") or "The server filtered the reply.")
        return Reply(None, "content_filter", error_text, finish_reason, body)
    if text.strip() or message.get("tool_calls"):
        return Reply(text, finish_reason=finish_reason, body=body)
    if not finish_reason:
        return None
    hint = " It reached max_tokens first." if finish_reason == "length" else ""
    return Reply(None, "empty_reply", f"The model returned no text.{hint}", finish_reason, body)


def extract_text(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or a list of parts."""
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))


def parse_error(body: Any) -> tuple[set[str], str | None]:
    """Return the error codes and message from `body`, in any of the common error formats."""
    body = body[0] if isinstance(body, list) and body else body
    if not isinstance(body, dict):
        return set(), None
    error = body.get("error") or body
    error = error if isinstance(error, dict) else {"message": error}
    error_text = error.get("message") or error.get("detail")
    return {str(error.get(name)) for name in ("code", "type")}, error_text and str(error_text)


def classify_error_response(
    status: int, codes: set[str], error_text: str, request: Mapping[str, Any]
) -> Reply | EndpointError:
    """Classify a response without an answer as a refusal of the row or an endpoint error."""
    message = f"answered {status}: {error_text}"
    if status in (400, 413, 422):
        # Some servers echo the request. Text that comes from the row is no evidence of an overflow.
        request_text = repr(request)
        overflow = next(
            (m for m in _OVERFLOW_PATTERN.finditer(error_text) if m[0] not in request_text), None
        )
        max_tokens = request.get("max_tokens") or request.get("max_completion_tokens")
        limit = overflow and overflow.lastindex and int(overflow[overflow.lastindex])
        if limit and isinstance(max_tokens, int) and max_tokens >= limit:
            return EndpointError(
                "endpoint_rejected", f"{message} No row can fit: lower max_tokens."
            )
        for code in sorted(codes & _REFUSALS_BY_ERROR_CODE.keys()):
            return Reply(refusal=_REFUSALS_BY_ERROR_CODE[code], message=error_text)
        if overflow:
            return Reply(refusal="context_overflow", message=error_text)
        if status == 413 and "rate_limit_exceeded" not in codes:
            return Reply(refusal="request_too_large", message=error_text)
    if status in (401, 403):
        return EndpointError("endpoint_unauthorized", f"{message} Check the key.")
    if status == 404:
        return EndpointError("endpoint_rejected", f"{message} Check base_url and the model's name.")
    if 300 <= status < 400:
        return EndpointError("endpoint_rejected", f"{message} The key never follows a redirect.")
    if status < 300:
        message = f"answered {status} without a result: {error_text}"
    if status < 300 or status in (408, 425, 429) or status >= 500:
        return EndpointError("endpoint_unavailable", message, "insufficient_quota" not in codes)
    return EndpointError("endpoint_rejected", message)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from the Retry-After headers, which hold a number or a date."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["Retry-After"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time())
    return None
