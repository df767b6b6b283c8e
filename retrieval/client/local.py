"""Search an index in this process, with no server."""

import asyncio
from pathlib import Path

from retrieval.client.base import BatchingClient, RetrieverOutage
from retrieval.index import open_index
from retrieval.passage import Hit


class LocalClient(BatchingClient):
    def __init__(self, index: Path) -> None:
        super().__init__()
        self._path = index
        self._retriever = open_index(index)

    def check(self) -> None:
        """Opening the index was the check."""

    async def _search_batch(self, queries: list[str], topk: int) -> list[list[Hit]]:
        try:
            return await asyncio.to_thread(self._retriever.search, queries, topk)
        except (OSError, ValueError) as error:
            raise RetrieverOutage(f"The index {self._path} cannot be read ({error}). Build it again.") from error
