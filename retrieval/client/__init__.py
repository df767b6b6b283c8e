"""Async access to a retriever, over HTTP or in this process. Concurrent searches are merged into batches."""

from pathlib import Path

from retrieval.client.base import RetrieverOutage, SearchClient
from retrieval.client.local import LocalClient
from retrieval.client.remote import RemoteClient, is_this_machine, redact_url
from retrieval.files import UserError

__all__ = ["RetrieverOutage", "SearchClient", "connect", "is_this_machine", "redact_url"]


def connect(
    *, url: str | None = None, index: Path | None = None, timeout: float = 30.0, retries: int = 5
) -> SearchClient:
    """A client for the index folder `index` if it is given, else for the server at `url`.

    Each request to a server gets `timeout` seconds, and `retries` more tries after the first.
    """
    if index is not None:
        return LocalClient(index)
    if not url:
        raise UserError("No retriever is set. Give an index folder, or a URL like http://127.0.0.1:8000/retrieve.")
    return RemoteClient(url, timeout, retries)
