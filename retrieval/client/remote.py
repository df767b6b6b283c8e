"""Search through servers that speak Search-R1's /retrieve protocol, and fail over between them."""

import asyncio
import json
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import httpx
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from retrieval.client.base import BatchingClient
from retrieval.files import UserError, encode_json
from retrieval.passage import Hit
from retrieval.rankers.retriever import FINGERPRINT_HEADER, MAX_QUERY_CHARACTERS, TOKEN_VARIABLE, RetrieverOutage
from retrieval.urls import is_this_machine, parse_url, redact_url

_CHECK_SECONDS = 2.5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 8.0
_REST_SECONDS = 30  # for which a server that failed is asked last
_RETRYABLE_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_START_REMEDY = "Start it with `bash retrieval_launch.sh` or `search-r1 serve --index DIR`, or correct the URL."

_logger = logging.getLogger(__name__)


class _FailedRequest(Exception):
    def __init__(self, problem: str, remedy: str, *, may_pass: bool = True, wait: float = 0.0) -> None:
        super().__init__(problem)
        self.remedy = remedy
        self.may_pass = may_pass
        self.wait = wait


@dataclass(eq=False)
class _Server:
    url: httpx.URL
    name: str
    busy: int = 0
    rests_until: float = 0.0


_Ask = Callable[[_Server], Awaitable[list[list[Hit]]]]


class RemoteClient(BatchingClient):
    def __init__(self, urls: Sequence[str], timeout: float, retries: int, follow: bool = False) -> None:
        super().__init__(servers=len(urls))
        if not timeout > 0 or retries < 0:
            raise UserError(f"The retriever needs timeout > 0 and retries >= 0, but they are {timeout} and {retries}.")
        self._servers = [_Server(parse_url(url), f"The retriever at {redact_url(url)}") for url in urls]
        self._timeout = timeout
        self._retries = retries
        self._follows = follow
        self._has_replied = False
        self._headers = {b"Content-Type": b"application/json"}
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            self._headers[b"Authorization"] = f"Bearer {token}".encode()
        self._tls = httpx.create_ssl_context()  # slow to make, so not once a request
        if (httpx_logger := logging.getLogger("httpx")).level == logging.NOTSET:
            httpx_logger.setLevel(logging.WARNING)  # at INFO it prints every request's URL, credentials included

    def check(self) -> None:
        """One server must answer. Another may be down, but not serve other passages."""
        outcomes: dict[_Server, object] = {}

        def probe(server: _Server) -> None:
            try:  # an empty batch is valid for every server and searches nothing, so a slow index still passes
                outcomes[server] = asyncio.run(self._search_at(server, [], 1, _CHECK_SECONDS))
            except Exception as error:
                outcomes[server] = error

        # A thread works under a running event loop too, and can be left behind if a name lookup hangs.
        threads = [threading.Thread(target=probe, args=(server,), daemon=True) for server in self._servers]
        deadline = time.monotonic() + _CHECK_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        for server in self._servers:
            failure = outcomes.get(server, _stalled(_CHECK_SECONDS))
            if isinstance(failure, _FailedRequest):
                if not failure.may_pass or [] not in outcomes.values():
                    raise UserError(f"{server.name} {failure}. {failure.remedy}")
                _logger.warning("%s %s. The others are used until it answers.", server.name, failure)
                server.rests_until = time.monotonic() + _REST_SECONDS
            elif isinstance(failure, Exception):
                raise failure

    async def document(self, passage_id: str) -> list[Hit]:
        body = encode_json({"id": passage_id[:MAX_QUERY_CHARACTERS]})

        def ask(server: _Server) -> Awaitable[list[list[Hit]]]:
            beside = server.url.path.rstrip("/").rpartition("/")[0]
            return self._request(server.url.copy_with(path=f"{beside}/document"), body, 1, self._timeout)

        (passages,) = await self._with_retries(ask)
        return passages

    async def _search_batch(self, queries: list[str], topk: int) -> list[list[Hit]]:
        return await self._with_retries(partial(self._search_at, queries=queries, topk=topk, seconds=self._timeout))

    async def _with_retries(self, ask: _Ask) -> list[list[Hit]]:
        backoff = wait_exponential(_FIRST_PAUSE_SECONDS, max=_LONGEST_PAUSE_SECONDS)
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, _FailedRequest) and error.may_pass),
            stop=stop_after_attempt(self._retries + 1),
            wait=lambda state: max(backoff(state), state.outcome.exception().wait),  # type: ignore[union-attr]
            reraise=True,
        )
        try:
            return await retrying(self._ask_in_turn, ask)
        except _FailedRequest as failure:
            raise RetrieverOutage(
                f"{failure}, on try {retrying.statistics['attempt_number']}. {failure.remedy}"
            ) from None

    async def _ask_in_turn(self, ask: _Ask) -> list[list[Hit]]:
        failures = []
        for server in sorted(self._servers, key=lambda each: (each.rests_until > time.monotonic(), each.busy)):
            server.busy += 1
            try:
                return await ask(server)
            except _FailedRequest as error:
                server.rests_until = time.monotonic() + (error.wait or _REST_SECONDS)
                error.args = (f"{server.name} {error}",)
                failures.append(error)
                _logger.warning("%s.", error)
            finally:
                server.busy -= 1
        raise max(failures, key=lambda each: each.may_pass)

    async def _search_at(self, server: _Server, queries: list[str], topk: int, seconds: float) -> list[list[Hit]]:
        # Search-R1's own server crashes unless scores are asked for, and its reranker reads topk_rerank alone.
        body = encode_json({"queries": queries, "topk": topk, "topk_rerank": topk, "return_scores": True})
        return await self._request(server.url, body, len(queries), seconds)

    async def _request(self, url: httpx.URL, body: bytes, lists: int, seconds: float) -> list[list[Hit]]:
        try:
            # One deadline for the whole exchange: httpx's own timeouts restart with every byte that trickles in.
            async with asyncio.timeout(seconds):
                response = await self._post(url, body)
        except TimeoutError:
            raise _stalled(seconds) from None
        except httpx.LocalProtocolError:  # its text would show the header
            raise _FailedRequest("cannot be asked", f"Check {TOKEN_VARIABLE}.", may_pass=False) from None
        except httpx.HTTPError as error:
            raise _FailedRequest(f"cannot be reached ({str(error) or type(error).__name__})", _START_REMEDY) from None
        if not response.is_success:
            raise _refused(response)
        hits = await asyncio.to_thread(_parse_reply, response.content, lists)
        self._require_same_retriever(response.headers.get(FINGERPRINT_HEADER))
        return hits

    def _require_same_retriever(self, fingerprint: str | None) -> None:
        """Checked on every reply, since a server can be started again on another index."""
        if self._follows or not self._has_replied:
            self.fingerprint, self._has_replied = fingerprint, True
        if fingerprint != self.fingerprint:
            problem = f"has the fingerprint {fingerprint}, where {self.fingerprint} is in use"
            raise _FailedRequest(problem, "Serve one index, with the same settings, at every URL.", may_pass=False)

    async def _post(self, url: httpx.URL, body: bytes) -> httpx.Response:
        # A connection for each batch costs little, and none outlives its event loop or goes stale between steps.
        async with httpx.AsyncClient(verify=self._tls, trust_env=not is_this_machine(url.host), timeout=None) as http:
            # With this, a server whose index is updated goes on giving the passages that the run began with.
            held = {} if self._follows else {FINGERPRINT_HEADER.encode(): (self.fingerprint or "any").encode()}
            return await http.post(url, content=body, headers=self._headers | held)


def _stalled(seconds: float) -> _FailedRequest:
    return _FailedRequest(f"did not answer within {seconds:g} s", "Check that it is running and not overloaded.")


def _refused(response: httpx.Response) -> _FailedRequest:
    status = response.status_code
    problem = f"answered HTTP {response.status_code}"
    if FINGERPRINT_HEADER in response.headers:  # our own server, whose messages hold no secret
        problem += f" ({response.text[:400]})"
    if response.is_server_error or status in _RETRYABLE_CLIENT_ERRORS:
        wait = response.headers.get("Retry-After", "")
        seconds = min(int(wait), _REST_SECONDS) if wait.isdecimal() else 0
        return _FailedRequest(problem, "Look in the server's log for the cause.", wait=seconds)
    remedy = "Check the URL, which usually ends in /retrieve, and any credentials in it."
    if status == HTTPStatus.UNAUTHORIZED:
        remedy = f"Set the environment variable {TOKEN_VARIABLE} to the server's token, or check the URL's credentials."
    return _FailedRequest(problem, remedy, may_pass=False)


def _parse_reply(content: bytes, query_count: int) -> list[list[Hit]]:
    try:
        result = json.loads(content)["result"]
        if isinstance(result, list) and len(result) == query_count and all(isinstance(hits, list) for hits in result):
            return [[Hit.from_json(hit) for hit in hits] for hits in result]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise _FailedRequest(
        "did not reply with one list of passages for each query", "Check that the URL is a retriever's /retrieve route."
    )
