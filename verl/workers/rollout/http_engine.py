"""What the clients of vLLM and SGLang share."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import not_
from pathlib import Path
from typing import Any

import httpx
import torch
from tenacity import RetryError, Retrying, retry_if_result, stop_after_attempt, wait_fixed

from retrieval.client import is_this_machine, redact_url
from verl.config.rollout_schema import RolloutConfig
from verl.data.tokenizer import Tokenizer
from verl.engine import Completion, Finish, Request, derive_seed
from verl.errors import WorkerFailure
from verl.models.loading import Model
from verl.models.weights import Weights
from verl.workers.rollout.stopping import ends_near_a_stop_string, finish_reason

# An idle connection would belong to one event loop, and could go stale between two steps.
_NO_KEEP_ALIVE = httpx.Limits(max_connections=None, max_keepalive_connections=0)
_CACHE_RESET_TRIES = 20
# A turn that is asked for in pieces can be interrupted on any server, and its prefix cache makes the next piece cheap.
_TOKENS_BETWEEN_INTERRUPTIONS = 64


@dataclass(frozen=True)
class Launch:
    """What a server is started with."""

    model: Path
    rollout: RolloutConfig
    dtype: torch.dtype
    episode_tokens: int
    sleeps: bool
    free_share: float = 1.0  # of the GPU's memory, at its start


def module_command(module: str, options: dict[str, Any], *first: str) -> list[str]:
    """An option whose value is None is left to the engine."""
    return [
        "-m",
        module,
        *first,
        *(str(word) for option in options.items() if option[1] is not None for word in option),
    ]


class HttpEngine(ABC):
    """The client of one server, for one batch. The server outlives it."""

    starts_beside_weights = False  # its command then names their folder by a relative path

    def __init__(
        self,
        url: str,
        tokenizer: Tokenizer,
        rollout: RolloutConfig,
        label: str,
        version: int | None = None,
        log_tail: Callable[[], str] = str,
    ) -> None:
        self._url = url.rstrip("/")
        self._tokenizer = tokenizer
        self._rollout = rollout
        self._label = label
        self._version = version
        self._log_tail = log_tail
        self._slots = asyncio.Semaphore(rollout.max_num_seqs)
        self._interruptions = 0
        self._options: dict[str, Any] = {
            "verify": httpx.create_ssl_context(),
            "trust_env": not is_this_machine(httpx.URL(url).host),
            "timeout": rollout.timeout,
        }
        self._http = httpx.AsyncClient(**self._options, limits=_NO_KEEP_ALIVE)

    @staticmethod
    @abstractmethod
    def command(launch: Launch) -> tuple[list[str], dict[str, str]]:
        """The arguments after `python`, and the environment to add."""

    @staticmethod
    def served_weights(weights: Weights, model: Model, temperature: float) -> Weights:
        return weights

    @abstractmethod
    def load_weights(self, folder: Path) -> None: ...

    @abstractmethod
    def sleep(self, drop_weights: bool = False) -> None: ...

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    async def _sample(self, request: Request) -> tuple[list[int], list[float]]: ...

    @abstractmethod
    def _try_to_clear_cache(self) -> bool: ...

    def wake_cache(self) -> None:  # noqa: B027
        """For an engine whose `wake` leaves out the KV cache, so that loading weights has its room."""

    def checksum(self) -> str | None:
        """Of the weights that the server holds, where it gives one."""
        return None

    def clear_cache(self) -> None:
        """A server refuses while it still holds a request's blocks."""
        retrying = Retrying(
            retry=retry_if_result(not_), stop=stop_after_attempt(_CACHE_RESET_TRIES), wait=wait_fixed(0.25)
        )
        try:
            retrying(self._try_to_clear_cache)
        except RetryError:
            raise self._failure(
                "would not clear its prefix cache: make sure that nothing else sends it requests"
            ) from None

    async def generate(self, request: Request) -> Completion:
        """Our own rule says where a turn ends. If the server stopped at a tag that is mere text, it is asked again."""
        sampled, log_probs = list(request.written), list[float]()
        interruptions, finish = self._interruptions, None
        while not finish:
            left = request.max_tokens - len(sampled)
            rest = replace(
                request,
                ids=(*request.ids, *sampled),
                max_tokens=min(left, _TOKENS_BETWEEN_INTERRUPTIONS) if request.interruptible else left,
                seed=derive_seed(request.seed, len(sampled)) if sampled else request.seed,
            )
            async with self._slots:
                if self._interruptions != interruptions:
                    finish = Finish.INTERRUPTED
                    break
                ids, more = await self._read_sample(rest)
            for token, log_prob in zip(ids, more, strict=True):
                sampled.append(token)
                log_probs.append(log_prob)
                if finish := finish_reason(sampled, request, self._tokenizer):
                    break
            if not (finish or len(ids) == rest.max_tokens or ends_near_a_stop_string(ids, request, self._tokenizer)):
                raise self._failure(f"gave up a request after {len(ids)} tokens: check its context length and its log")
        return request.streamed(Completion(sampled[len(request.written) :], log_probs, finish, self._version))

    async def interrupt(self) -> None:
        self._interruptions += 1

    async def _read_sample(self, request: Request) -> tuple[list[int], list[float]]:
        try:
            ids, log_probs = await self._sample(request)
            if len(ids) != len(log_probs) or not all(map(math.isfinite, log_probs)):
                raise ValueError("not one finite log-probability for each token")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise self._failure(f"sent a reply that cannot be read ({error!r}): check its version") from None
        return ids, log_probs

    async def _post(self, route: str, body: dict[str, Any]) -> Any:
        try:
            return self._checked(await self._http.post(self._url + route, json=body), route).json()
        except httpx.HTTPError as error:
            raise self._failure(f"did not answer {route} ({error!r})") from None

    def _control(self, route: str, body: dict[str, Any] | None = None, *, may_refuse: bool = False) -> httpx.Response:
        """A POST, or a GET if there is no body."""
        try:
            reply = httpx.request("GET" if body is None else "POST", self._url + route, json=body, **self._options)
        except httpx.HTTPError as error:
            raise self._failure(f"did not answer {route} ({error!r})") from None
        return reply if may_refuse and reply.is_client_error else self._checked(reply, route)

    def _checked(self, reply: httpx.Response, route: str) -> httpx.Response:
        if not reply.is_success:
            raise self._failure(f"answered {route} with HTTP {reply.status_code}: {reply.text[:500]}")
        return reply

    def _confirm_version(self, reported: str) -> None:
        if reported != self._label:
            raise self._failure(f"holds weights {reported}, not {self._label}: another run may be updating it")

    def _failure(self, problem: str) -> WorkerFailure:
        return WorkerFailure(f"{self._rollout.name} at {redact_url(self._url)} {problem}. {self._log_tail()}".strip())
