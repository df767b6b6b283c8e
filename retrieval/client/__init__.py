"""Async access to a retriever, over HTTP or in this process. Concurrent searches are merged into batches."""

from collections.abc import Sequence
from pathlib import Path

from retrieval.client.base import SearchClient
from retrieval.client.local import LocalClient
from retrieval.client.remote import RemoteClient
from retrieval.files import UserError
from retrieval.rankers.index import open_index
from retrieval.rankers.latest import LatestIndex
from retrieval.rankers.rerank import DEFAULT_CANDIDATES, Reranked, Reranker
from retrieval.rankers.retriever import RetrieverOutage
from retrieval.rankers.second_hop import SecondHop
from retrieval.urls import is_this_machine, redact_url

__all__ = ["RetrieverOutage", "SearchClient", "connect", "is_this_machine", "redact_url"]


def connect(
    *,
    url: str | Sequence[str] | None = None,
    index: Path | None = None,
    timeout: float = 30.0,
    retries: int = 8,
    reranker: str | Reranker | None = None,
    candidates: int = DEFAULT_CANDIDATES,
    encoder: str | None = None,
    second_hop: bool = False,
    follow: bool = False,
) -> SearchClient:
    """A client for the index folder `index` if it is given, else for the servers at `url`.

    Each request gets `timeout` seconds, and each server `retries` more tries after the first. A `reranker` orders the
    index's first `candidates` hits. The client keeps the passages that it began with, unless it is to `follow` updates.
    """
    if index is not None:
        base = LatestIndex(index, encoder) if follow else open_index(index, encoder)
        reranker = Reranker(reranker) if reranker and isinstance(reranker, str) else reranker
        retriever = Reranked(base, reranker, candidates) if isinstance(reranker, Reranker) else base
        return LocalClient(SecondHop(retriever, base) if second_hop else retriever, f"The index {index}")
    if second_hop:
        raise UserError(
            "A server makes its own second hop. Start it with `search-r1 serve --second-hop`, or give an index."
        )
    if reranker:
        raise UserError(
            "A server does its own reranking. Start it with `search-r1 serve --reranker`, or give an index."
        )
    if not url:
        raise UserError("No retriever is set. Give an index folder, or a URL like http://127.0.0.1:8000/retrieve.")
    return RemoteClient([url] if isinstance(url, str) else url, timeout, retries, follow)
