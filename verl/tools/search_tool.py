"""Search, as a tool."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from retrieval.client import SearchClient, connect
from retrieval.passage import Hit
from retrieval.rankers.names import mentioning_a_name
from retrieval.rankers.retriever import MAX_TOPK
from verl.concurrency import together
from verl.episodes.turn import SEARCH, queries_in
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import BadArguments, OpenAIFunctionToolSchema, ToolResponse

__all__ = ["SearchTool"]

_MAX_QUERIES = 8
_QUERIES = {"type": "array", "items": {"type": "string"}, "description": "One or more queries."}
SEARCH_SCHEMA = OpenAIFunctionToolSchema.model_validate(
    {
        "function": {
            "name": SEARCH,
            "description": "Find passages for each query.",
            "parameters": {"properties": {"query_list": _QUERIES}, "required": ["query_list"]},
        }
    }
)


class SearchTool(BaseTool):
    """`config` holds `topk` and `require_names`, and `retrieval_service_url` unless there is a `client`."""

    def __init__(
        self,
        config: Mapping[str, Any],
        tool_schema: OpenAIFunctionToolSchema | None = None,
        *,
        client: SearchClient | None = None,
    ) -> None:
        super().__init__(config, tool_schema or SEARCH_SCHEMA)
        self._client = client or connect(url=config.get("retrieval_service_url"), timeout=config.get("timeout", 30))
        if client is None:
            self._client.check()
        self.topk: int = config.get("topk", 3)
        self._requires_names: bool = config.get("require_names", False)
        self._plain_client: SearchClient | None = None
        self._searches: dict[tuple[str, int, bool], asyncio.Task[list[list[Hit]]]] = {}

    async def search(self, queries: Sequence[str], topk: int | None = None, plain: bool = False) -> list[list[Hit]]:
        """Until `aclose`, each query is sent once. A group's rollouts often repeat one, and then share its passages.

        A `plain` search leaves out this process's reranker and second hop.
        """
        topk = min(topk, MAX_TOPK) if topk else self.topk
        return await together(self._search_once(query, topk, plain) for query in queries)

    def forget_results(self) -> None:
        """A server's batch never ends, and must not keep every result or a past failure."""
        self._searches = {key: search for key, search in self._searches.items() if not search.done()}

    async def aclose(self) -> None:
        searches, self._searches = self._searches, {}
        unfinished = [search for search in searches.values() if not search.done()]
        for search in unfinished:
            search.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await self._client.aclose()
        if self._plain_client:
            await self._plain_client.aclose()

    async def execute(
        self, instance_id: str, parameters: Mapping[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, float]]:
        queries = queries_in(parameters)
        if (
            not isinstance(queries, list)
            or not 0 < len(queries) <= _MAX_QUERIES
            or not all(isinstance(each, str) for each in queries)
        ):
            raise BadArguments(f"give 1 to {_MAX_QUERIES} queries, each a string")
        # A searcher adds its question to each query, and fetches more hits than it shows.
        sent = list(map(kwargs.get("rewrite", str), queries))
        found = await self.search(sent, kwargs.get("depth"), kwargs.get("plain", False))
        return ToolResponse(passages=tuple(map(tuple, found))), 0.0, {}

    async def _search_once(self, query: str, topk: int, plain: bool) -> list[Hit]:
        if (key := (query, topk, plain)) not in self._searches:
            client = self._client
            if plain:
                client = self._plain_client = self._plain_client or client.plain()
            self._searches[key] = asyncio.create_task(client.search([query], topk))
        (hits,) = await asyncio.shield(self._searches[key])
        return mentioning_a_name(query, hits) if self._requires_names else hits
