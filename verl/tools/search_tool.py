"""Search, as a tool."""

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

    async def search(self, queries: Sequence[str]) -> list[list[Hit]]:
        return await self._client.search(queries, self.config["topk"])

    async def execute(
        self, instance_id: str, parameters: Mapping[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, float]]:
        results = await self.search(parameters["query_list"])
        return ToolResponse(passages=tuple(hit for hits in results for hit in hits)), 0.0, {}
