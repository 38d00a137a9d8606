"""`ModelProxy`, an operator's `ctx.endpoint`, and `open_model_proxy`, which runs one for a call."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from artisan_dagster.core import identity
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.llm.credentials import Credentials
from artisan_dagster.llm.endpoints import Endpoint
from artisan_dagster.llm.proxy.caching_client import CachingClient, RequestOrigin, RowIdentity
from artisan_dagster.llm.proxy.response_parsing import CHAT, Reply
from artisan_dagster.llm.proxy.server import ROW_HEADER, ProxyServer
from artisan_dagster.llm.proxy.upstream import UpstreamClient
from artisan_dagster.llm.response_cache import DIRECTORY_NAME, ResponseCache
from artisan_dagster.rows.api.events import Rows, get_identities
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.api.row_operator import Params
from artisan_dagster.rows.api.run_context import InputReader

_POLL_SECONDS = 0.05


class ModelProxy:
    """An operator's interface to its model.

    Call `chat` or `post`, or point any OpenAI client at `base_url`, with `token` as its API key. An
    endpoint error fails the step even if the operator catches it.

    Example:
        replies = ctx.endpoint.chat(batch, batch["text"], system="Answer yes or no.")
        labels = [reply.text for reply in replies]
    """

    def __init__(
        self,
        endpoint: Endpoint,
        loop: _EventLoopThread,
        client: CachingClient,
        server: ProxyServer,
        base_url: str,
    ) -> None:
        self.model, self.max_parallel = endpoint.model, endpoint.max_parallel
        self.base_url, self.token = base_url, server.token
        self._loop, self._client, self._server = loop, client, server

    def chat(
        self, rows: Rows, prompts: Iterable[Any], *, system: str | None = None, **options: Any
    ) -> list[Reply]:
        """Send one request per row. A prompt is text or a message list. Each body gets `options`."""
        system_messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompts, pa.Array | pa.ChunkedArray):
            prompts = prompts.to_pylist()
        conversations = (
            p if isinstance(p, list) else [{"role": "user", "content": p or ""}] for p in prompts
        )
        bodies = [{**options, "messages": system_messages + messages} for messages in conversations]
        return self.post(CHAT, rows, bodies)

    def post(
        self, path: str, rows: Rows | None, bodies: Sequence[Mapping[str, Any]]
    ) -> list[Reply]:
        """Send a body for each row to `chat/completions`, `completions` or `embeddings`.

        Replies are in the order of `bodies`. Pass `rows=None` if each body covers several rows.
        """
        identities: Sequence[RowIdentity | None] = (
            [None] * len(bodies) if rows is None else _list_row_identities(rows)
        )
        if len(identities) != len(bodies):
            raise ValueError(f"There are {len(bodies):,} requests for {len(identities):,} rows.")

        async def send_all() -> list[Reply | None]:
            requests = (
                self._client.send_request(path, *pair)
                for pair in zip(identities, bodies, strict=True)
            )
            return await asyncio.gather(*requests)

        replies = self._loop.run(send_all())
        self.raise_on_failure()
        return [reply for reply in replies if reply]

    def headers(self, rows: Rows) -> list[dict[str, str]]:
        """Return, for each row, the header that associates a client's request with it."""
        return [
            {ROW_HEADER: f"{key}:{occurrence}"} for key, occurrence in _list_row_identities(rows)
        ]

    def markers(self, rows: Rows) -> list[str]:
        """Return, for each row, a prefix for the last message, for clients that cannot set headers."""
        return list(map(self._server.format_marker, _list_row_identities(rows)))

    def marked_replies(self, rows: Rows) -> list[Reply | None]:
        """Return the reply to each row's marked request, or None for a row without one."""
        self.raise_on_failure()
        return list(map(self._server.marked_replies.get, _list_row_identities(rows)))

    @property
    def completed_count(self) -> int:
        """The number of requests that have received a reply."""
        return self._client.completed_count

    def raise_on_failure(self) -> None:
        """Raise the first endpoint error, if any."""
        if failure := self._client.failure:
            raise OperatorError(failure.code, failure.message, failure.details) from None


def _list_row_identities(rows: Rows) -> list[RowIdentity]:
    return get_identities(rows).rows()


class _EventLoopThread:
    """An event loop in a thread. `close` cancels its remaining tasks."""

    def __init__(self, cancelled: Callable[[], bool] | None) -> None:
        self._cancelled, self._done = cancelled, asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self.exit_stack = AsyncExitStack()
        self._thread = threading.Thread(target=self._run_loop, name="model proxy", daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        async def run_until_closed() -> None:
            async with self.exit_stack:
                await self._done.wait()
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(run_until_closed())

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        while not wait([future], _POLL_SECONDS).done:
            if self._cancelled and self._cancelled():
                raise OperatorError("cancelled", "Cancelled while waiting for the model.")
        return future.result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._done.set)
        self._thread.join()


@contextmanager
def open_model_proxy(
    endpoint: Endpoint,
    manifest: OperatorManifest,
    params: Params,
    source: pa.Table | InputReader,
    *,
    sample: bool = False,
    cache_dir: Path | None = None,
    skip_cache: bool = False,
    step_id: str | None = None,
    step_name: str | None = None,
    cancelled: Callable[[], bool] | None = None,
) -> Iterator[ModelProxy]:
    """Run a model proxy while an operator processes `source`, and raise any endpoint error.

    With `cache_dir`, requests are logged there and cached replies are reused. `skip_cache` reuses
    only the replies that `step_id` received. `sample` limits `max_attempts` to 3, for previews.
    """
    if sample:
        endpoint = endpoint.model_copy(update={"max_attempts": min(endpoint.max_attempts, 3)})
    credentials = Credentials(endpoint)
    cache, batch = None, ""
    with ExitStack() as stack:
        if cache_dir:
            is_batch = isinstance(source, pa.Table)
            rows = _list_row_identities(source) if is_batch else []
            batch = identity.compute_digest("batch", rows)
            cache = ResponseCache(
                cache_dir / DIRECTORY_NAME / _compute_cache_scope(endpoint, manifest, params),
                {key for key, _ in rows} if is_batch else None,
                (step_id or "") if skip_cache else None,
            )
            stack.callback(cache.close)
        loop = stack.enter_context(closing(_EventLoopThread(cancelled)))
        origin = RequestOrigin(
            operator=manifest.ref, step_id=step_id, step_name=step_name, batch=batch
        )

        async def start_proxy() -> tuple[CachingClient, ProxyServer, str]:
            upstream = UpstreamClient(endpoint, credentials)
            await loop.exit_stack.enter_async_context(upstream.session)
            client = CachingClient(endpoint, upstream, cache, origin)
            server = ProxyServer(client)
            loop.exit_stack.push_async_callback(server.runner.cleanup)
            return client, server, await server.listen()

        client, server, base_url = loop.run(start_proxy())
        proxy = ModelProxy(endpoint, loop, client, server, base_url)
        try:
            yield proxy
        except Exception:
            if cache:
                with suppress(OperatorError):
                    loop.run(client.drain())
            proxy.raise_on_failure()  # An endpoint error is the root cause of whatever the operator raised.
            raise
        loop.run(client.drain())
        proxy.raise_on_failure()


def _compute_cache_scope(endpoint: Endpoint, manifest: OperatorManifest, params: Params) -> str:
    """Return the name of the cache subdirectory, within which requests may share replies.

    Steps that differ only in their output column get separate samples. Thresholds are excluded, so
    changing one sends no new request.
    """
    threshold_params = {spec.param for spec in manifest.thresholds}
    key_params = {name: value for name, value in params.items() if name not in threshold_params}
    scope_json = identity.encode_canonical_json([endpoint.get_key_parts(), key_params])
    return f"{manifest.name}-{identity.compute_digest('replies', scope_json)}"
