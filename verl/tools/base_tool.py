"""The interface of a tool, with verl's method names."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from retrieval.passage import Hit


@dataclass(frozen=True)
class ToolResponse:
    """Text, or passages for the dialect to lay out."""

    text: str | None = None
    passages: tuple[Hit, ...] = ()


class BaseTool(ABC):
    """The loop calls `create`, `execute` and `release` once for each call."""

    def __init__(self, config: Mapping[str, Any], tool_schema: Mapping[str, Any] | None = None) -> None:
        self.config = config
        self.tool_schema = tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or uuid.uuid4().hex, ToolResponse()

    @abstractmethod
    async def execute(
        self, instance_id: str, parameters: Mapping[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, float]]:
        """The reply, a step reward and metrics."""

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        return None
