"""What a sampler must do: ids, sampling settings and a seed in; ids, log-probabilities and a finish reason out."""

import asyncio
import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol, runtime_checkable

from verl.episodes.grammar import Grammar
from verl.episodes.turn import Fault

EpisodeKey = tuple[int, int]  # its group, and its place there


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. A `top_k` under 1 is no limit."""

    temperature: float
    top_p: float = 1.0
    top_k: int = -1


GREEDY = Sampling(temperature=0.0)


@dataclass(frozen=True)
class Request:
    ids: Sequence[int]
    sampling: Sampling
    max_tokens: int
    seed: int
    episode: Hashable  # the same for all turns of one episode
    stop: tuple[str, ...] = ()
    on_token: Callable[[int], None] | None = None  # it may be called on another thread
    group: Hashable = None  # episodes that share a prompt
    branch: int = 0  # which of the candidates for this turn it is
    candidates: int = 1  # how many the episode asks for at once
    grammar: Grammar | None = None  # it says where a stop string is mere text
    interruptible: bool = False
    written: tuple[int, ...] = ()  # the turn's tokens before it was interrupted, which count towards `max_tokens`

    def streamed(self, completion: "Completion") -> "Completion":
        """Stream the tokens of a completion that has arrived all at once."""
        if self.on_token:
            for token in completion.ids:
                self.on_token(token)
        return completion


class Finish(StrEnum):
    STOP_STRING = "stop_string"
    END_TOKEN = "end_token"
    LENGTH = "length"
    INTERRUPTED = "interrupted"  # perhaps with no token at all


@dataclass(frozen=True)
class Completion:
    """`ids` follow those already written, and run through the token that ended the turn.

    `log_probs` are taken after the temperature (1 when greedy) and before top-k and top-p, as the trainer takes them.
    """

    ids: list[int]
    log_probs: list[float]
    finish: Finish
    version: int | None = None  # of the weights that sampled it
    resumed: tuple[tuple[int, int], ...] = ()  # as in `Span`: where other versions took over
    reasoning: str = ""  # what a server kept apart from the turn
    fault: Fault | None = None  # with no text, it ends the episode


class Engine(Protocol):
    async def generate(self, request: Request) -> Completion: ...


class EngineOwner(Protocol):
    def sampling(self) -> AbstractContextManager[Engine]: ...


@runtime_checkable
class Paced(Protocol):
    """An engine that can compute only while all its episodes wait for it, so that no reply's timing shapes a batch."""

    async def expect(self, episodes: Sequence[EpisodeKey]) -> None: ...

    async def finish(self, episode: EpisodeKey) -> None: ...


@runtime_checkable
class Interruptible(Protocol):
    async def interrupt(self) -> None:
        """The turns that it has been asked for soon return, with the tokens that they have so far."""


class Replicas:
    """Engines with the same weights. A group stays on the one that has its prompt and its episodes' history cached."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        self._assigned: dict[Hashable, Engine] = {}

    async def generate(self, request: Request) -> Completion:
        return await self._engine_of(request.episode if request.group is None else request.group).generate(request)

    async def expect(self, episodes: Sequence[EpisodeKey]) -> None:
        for engine in self._engines:
            if isinstance(engine, Paced):
                await engine.expect([episode for episode in episodes if self._engine_of(episode[0]) is engine])

    async def finish(self, episode: EpisodeKey) -> None:
        if isinstance(engine := self._engine_of(episode[0]), Paced):
            await engine.finish(episode)

    async def interrupt(self) -> None:
        await asyncio.gather(*(engine.interrupt() for engine in self._engines if isinstance(engine, Interruptible)))

    def _engine_of(self, key: Hashable) -> Engine:
        return self._assigned.setdefault(key, self._engines[len(self._assigned) % len(self._engines)])


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, whatever the process or the order of requests."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
