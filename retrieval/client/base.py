"""The client's contract, and the merging of concurrent calls that every client shares."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from threading import get_ident

from retrieval.files import UserError
from retrieval.passage import Hit
from retrieval.rankers.rerank import Reranker
from retrieval.rankers.retriever import HITS_AT_ONCE, MAX_QUERY_CHARACTERS, NoDocuments

_MAX_BATCH_QUERIES = 256  # small enough for a slow server to answer within the timeout
_MAX_BATCHES_IN_FLIGHT = 2  # one is searched while the other travels; later calls pile up into full batches


class SearchClient(ABC):
    fingerprint: str | None = None  # known after `check`, if the retriever has one
    reranker: Reranker | None = None  # if this process has added one

    @abstractmethod
    async def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        """The hits for each query, best first. Raises RetrieverOutage if the retriever fails."""

    @abstractmethod
    async def aclose(self) -> None:
        """Cancel unfinished searches. The client can be used again, in this event loop or a later one."""

    @abstractmethod
    def check(self) -> None:
        """Raise UserError within 3 seconds unless a retriever answers."""

    async def document(self, passage_id: str) -> list[Hit]:
        """The passages of that passage's document, in order; none if no passage has the id. Works in any event loop."""
        raise NoDocuments

    def search_now(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        """For a caller that has no event loop."""

        async def search() -> list[list[Hit]]:
            try:
                return await self.search(queries, topk)
            finally:
                await self.aclose()

        return asyncio.run(search())

    def plain(self) -> "SearchClient":
        """The same retriever, without the reranker and the second hop that this process has added to it."""
        return self

    def known_ids(self, ids: Collection[str]) -> set[str] | None:
        """Those that the corpus has, or None if the retriever cannot say."""
        return None


class BatchingClient(SearchClient):
    _retries_itself = True

    def __init__(self, servers: int = 1) -> None:
        self._in_flight = servers * _MAX_BATCHES_IN_FLIGHT
        self._queues: dict[int, _BatchQueue] = {}  # Each thread has its own, for the event loop that it runs.

    @abstractmethod
    async def _search_batch(self, queries: list[str], topk: int) -> list[list[Hit]]: ...

    async def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        if topk < 1:
            raise UserError(f"topk is {topk}. Ask for at least 1 passage.")
        queue = self._queues.get(get_ident())
        if queue is None or queue.loop is not asyncio.get_running_loop():
            queue = self._queues[get_ident()] = _BatchQueue(self._search_batch, self._in_flight, self._retries_itself)
        # A policy that rambles in a query must not look like an outage.
        return await asyncio.gather(*(queue.submit(query[:MAX_QUERY_CHARACTERS], topk) for query in queries))

    async def aclose(self) -> None:
        queue = self._queues.pop(get_ident(), None)
        if queue is not None and queue.loop is asyncio.get_running_loop():
            await queue.close()


@dataclass(frozen=True)
class _Request:
    query: str
    topk: int
    reply: asyncio.Future[list[Hit]]


class _BatchQueue:
    """All that belongs to one event loop. Its senders exist only while requests wait."""

    def __init__(
        self, search_batch: Callable[[list[str], int], Awaitable[list[list[Hit]]]], in_flight: int, fail_together: bool
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._search_batch, self._in_flight = search_batch, in_flight
        self._fail_together = fail_together
        self._waiting: dict[int, deque[_Request]] = {}  # by topk, since a batch has only one
        self._senders: list[asyncio.Task[None]] = []

    def submit(self, query: str, topk: int) -> asyncio.Future[list[Hit]]:
        request = _Request(query, topk, self.loop.create_future())
        self._waiting.setdefault(topk, deque()).append(request)
        self._senders = [sender for sender in self._senders if not sender.done()]
        if len(self._senders) < self._in_flight:
            self._senders.append(self.loop.create_task(self._send_while_waiting()))
        return request.reply

    async def close(self) -> None:
        for request in self._take_all():
            request.reply.cancel()
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)

    async def _send_while_waiting(self) -> None:
        while self._waiting:
            batch = self._take_batch()
            try:
                await self._answer(batch)
            except Exception as error:
                # Those still waiting fail too, or each batch would sit through the same retries in turn.
                for request in batch + (self._take_all() if self._fail_together else []):
                    if not request.reply.done():
                        request.reply.set_exception(error)
            finally:
                for request in batch:
                    request.reply.cancel()  # only those left unanswered, when this task is cancelled

    async def _answer(self, batch: list[_Request]) -> None:
        queries = list(dict.fromkeys(request.query for request in batch if not request.reply.done()))
        if not queries:
            return
        hits = dict(zip(queries, await self._search_batch(queries, batch[0].topk), strict=True))
        for request in batch:
            if not request.reply.done():
                request.reply.set_result(list(hits[request.query]))

    def _take_batch(self) -> list[_Request]:
        topk = next(iter(self._waiting))
        requests = self._waiting.pop(topk)
        size = min(len(requests), _MAX_BATCH_QUERIES, max(1, HITS_AT_ONCE // topk))
        batch = [requests.popleft() for _ in range(size)]
        if requests:
            self._waiting[topk] = requests  # now last, so that another topk gets its turn
        return batch

    def _take_all(self) -> list[_Request]:
        waiting, self._waiting = self._waiting, {}
        return [request for requests in waiting.values() for request in requests]
