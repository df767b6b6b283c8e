"""Search through any server that speaks Search-R1's /retrieve protocol."""

import asyncio
import ipaddress
import json
import logging
import math
import re
import threading
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any

import httpx

from retrieval.client.base import BatchingClient, RetrieverOutage
from retrieval.files import UserError, encode_json
from retrieval.passage import Hit

_CHECK_SECONDS = 2.5
_TICK_SECONDS = 0.05
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 8.0
_PASSING_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_START_REMEDY = "Start it with `bash retrieval_launch.sh` or `search-r1 serve --index DIR`, or correct the URL."

_logger = logging.getLogger(__name__)


def redact_url(url: str) -> str:
    """Hide the user name, password and query string, also in a URL too malformed to parse."""
    without_login = re.sub(r"^(\w+://)?.*@", r"\1***@", url, flags=re.DOTALL)
    if "?" in url.rpartition("@")[0]:  # the @ may be in the query string, and then what follows it is secret too
        return without_login.partition("@")[0]
    return re.sub(r"\?.*", "?***", without_login, flags=re.DOTALL)


class _FailedRequest(Exception):
    def __init__(self, problem: str, remedy: str, *, may_pass: bool = True) -> None:
        super().__init__(problem)
        self.remedy = remedy
        self.may_pass = may_pass


class RemoteClient(BatchingClient):
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        super().__init__()
        if not timeout > 0 or retries < 0:
            raise UserError(f"The retriever needs timeout > 0 and retries >= 0, but they are {timeout} and {retries}.")
        self._url = _parse_url(url)
        self._name = f"The retriever at {redact_url(url)}"
        self._timeout = timeout
        self._retries = retries
        self._tls = httpx.create_ssl_context()  # slow to make, so not once a request
        if (httpx_logger := logging.getLogger("httpx")).level == logging.NOTSET:
            httpx_logger.setLevel(logging.WARNING)  # at INFO it prints every request's URL, credentials included

    def check(self) -> None:
        # An empty batch is valid for every server and searches nothing, so a slow index still passes.
        failures: list[Exception | None] = []

        def probe() -> None:
            try:
                asyncio.run(self._request([], 1, _CHECK_SECONDS))
                failures.append(None)
            except Exception as error:
                failures.append(error)

        # A thread works under a running event loop too, and can be left behind if a name lookup hangs.
        thread = threading.Thread(target=probe, daemon=True)
        thread.start()
        thread.join(_CHECK_SECONDS)
        failure = failures[0] if failures else _stalled(_CHECK_SECONDS)
        if isinstance(failure, _FailedRequest):
            raise UserError(f"{self._name} {failure}. {failure.remedy}")
        if failure is not None:
            raise failure

    async def _search_batch(self, queries: list[str], topk: int) -> list[list[Hit]]:
        tries, pause = 0, _FIRST_PAUSE_SECONDS
        while True:
            tries += 1
            try:
                return await self._request(queries, topk, self._timeout)
            except _FailedRequest as failure:
                if tries > self._retries or not failure.may_pass:
                    raise RetrieverOutage(f"{self._name} {failure}, on try {tries}. {failure.remedy}") from None
                _logger.warning("%s %s. Trying again in %g s.", self._name, failure, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _request(self, queries: list[str], topk: int, seconds: float) -> list[list[Hit]]:
        # Search-R1's own server crashes unless scores are asked for.
        body = encode_json({"queries": queries, "topk": topk, "return_scores": True})
        try:
            # One deadline for the whole exchange: httpx's own timeouts restart with every byte that trickles in.
            response = await _within(seconds, self._post(body))
        except TimeoutError:
            raise _stalled(seconds) from None
        except httpx.HTTPError as error:
            raise _FailedRequest(f"cannot be reached ({str(error) or type(error).__name__})", _START_REMEDY) from None
        if not response.is_success:
            raise _refused(response)
        return await asyncio.to_thread(_parse_reply, response.content, len(queries))

    async def _post(self, body: bytes) -> httpx.Response:
        # A connection for each batch costs little, and none outlives its event loop or goes stale between steps.
        use_proxies = not is_this_machine(self._url.host)
        async with httpx.AsyncClient(verify=self._tls, trust_env=use_proxies, timeout=None) as http:
            return await http.post(self._url, content=body, headers={"Content-Type": "application/json"})


async def _within(seconds: float, work: Coroutine[Any, Any, httpx.Response]) -> httpx.Response:
    """Time is counted in ticks, so that a forward pass that holds the event loop is not charged to the server."""
    task = asyncio.create_task(work)
    try:
        for _ in range(math.ceil(seconds / _TICK_SECONDS)):
            await asyncio.wait([task], timeout=_TICK_SECONDS)
            if task.done():
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) <= 65535:
            return parsed
    except (httpx.InvalidURL, ValueError):
        pass
    raise UserError(f"The retriever URL {redact_url(url)} is not valid. Write it like http://127.0.0.1:8000/retrieve.")


def is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _stalled(seconds: float) -> _FailedRequest:
    return _FailedRequest(f"did not answer within {seconds:g} s", "Check that it is running and not overloaded.")


def _refused(response: httpx.Response) -> _FailedRequest:
    problem = f"answered HTTP {response.status_code}"
    if response.is_server_error or response.status_code in _PASSING_CLIENT_ERRORS:
        return _FailedRequest(problem, "Look in the server's log for the cause.")
    remedy = "Check the URL, which usually ends in /retrieve, and any credentials in it."
    return _FailedRequest(problem, remedy, may_pass=False)


def _parse_reply(content: bytes, query_count: int) -> list[list[Hit]]:
    try:
        result = json.loads(content)["result"]
        if isinstance(result, list) and len(result) == query_count and all(isinstance(hits, list) for hits in result):
            return [[_parse_hit(hit) for hit in hits] for hits in result]
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise _FailedRequest(
        "did not reply with one list of passages for each query", "Check that the URL is a retriever's /retrieve route."
    )


def _parse_hit(hit: dict[str, Any]) -> Hit:
    # Search-R1's Lucene server may send no id, and its web search servers send neither id nor score.
    fields = dict(hit["document"])
    contents = fields.pop("contents")
    if not isinstance(contents, str):
        raise TypeError("contents is not a string")
    return Hit(str(fields.pop("id", "")), contents, float(hit.get("score", 0.0)), extra=fields)
