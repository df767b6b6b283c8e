"""Search, as a tool."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from retrieval.client import SearchClient
from retrieval.passage import Hit
from verl.tools.base_tool import BaseTool, ToolResponse


class SearchTool(BaseTool):
    """`config` holds `topk`; a call's parameters hold `query_list`."""

    def __init__(
        self, config: Mapping[str, Any], tool_schema: Mapping[str, Any] | None = None, *, client: SearchClient
    ) -> None:
        super().__init__(config, tool_schema)
        self._client = client
        self._searches: dict[str, asyncio.Task[list[list[Hit]]]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    async def search(self, queries: Sequence[str]) -> list[list[Hit]]:
        """Until `aclose`, each query is sent once. A group's rollouts often repeat one, and then share its passages."""
        self._forget_other_loops()
        for query in queries:
            if query not in self._searches:
                self._searches[query] = asyncio.create_task(self._client.search([query], self.config["topk"]))
        replies = await asyncio.gather(*(asyncio.shield(self._searches[query]) for query in queries))
        return [hits for (hits,) in replies]

    async def aclose(self) -> None:
        self._forget_other_loops()
        searches, self._searches = self._searches, {}
        for search in searches.values():
            search.cancel()
        await asyncio.gather(*searches.values(), return_exceptions=True)
        await self._client.aclose()

    async def execute(
        self, instance_id: str, parameters: Mapping[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, float]]:
        results = await self.search(parameters["query_list"])
        return ToolResponse(passages=tuple(hit for hits in results for hit in hits)), 0.0, {}

    def _forget_other_loops(self) -> None:
        if self._loop is not asyncio.get_running_loop():
            self._loop, self._searches = asyncio.get_running_loop(), {}
