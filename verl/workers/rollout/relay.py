"""An engine for episodes that outlive a set of weights. A turn that is interrupted goes on under the next."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from operator import itemgetter
from typing import Any

from verl.engine import Completion, Engine, EpisodeKey, Finish, Interruptible, Paced, Request

# An interruption can overtake a request on its way to another process, so it is repeated.
_SECONDS_BETWEEN_INTERRUPTIONS = 0.2


class Relay:
    def __init__(self, interruptible: bool) -> None:
        self._interruptible = interruptible
        self._engine: Engine | None = None
        self._held: list[tuple[Any, asyncio.Future[None]]] = []  # each with its episode
        self._running = 0
        self._is_idle = asyncio.Event()
        # The seconds for which the engine has had work, and since when it has had its present work.
        self._clock: tuple[float, float | None] = 0.0, None
        self.turns = 0  # that have ended

    @property
    def busy_seconds(self) -> float:
        """Any thread may read it."""
        seconds, since = self._clock
        return seconds if since is None else seconds + time.perf_counter() - since

    async def resume(self, engine: Engine) -> None:
        """The oldest episodes ask first, and an engine serves them in that order."""
        self._engine, held, self._held = engine, self._held, []
        for _, turn in sorted(held, key=itemgetter(0)):
            if not turn.done():
                turn.set_result(None)

    async def pause(self) -> None:
        """Once it returns, no turn is on the engine. Searches and tools go on."""
        engine, self._engine = self._engine, None
        while self._running:
            if isinstance(engine, Interruptible):
                await engine.interrupt()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_idle.wait(), _SECONDS_BETWEEN_INTERRUPTIONS)

    async def generate(self, request: Request) -> Completion:
        parts: list[Completion] = []
        while not parts or parts[-1].finish is Finish.INTERRUPTED:
            engine = await self._engine_for(request.episode)
            written = tuple(token for part in parts for token in part.ids)
            self._count(+1)
            try:
                part = await engine.generate(replace(request, written=written, interruptible=self._interruptible))
            finally:
                self._count(-1)
            parts += [part] if part.ids else []
        self.turns += 1
        return _joined(parts)

    async def expect(self, episodes: Sequence[EpisodeKey]) -> None:
        if isinstance(engine := await self._engine_for(episodes[0]), Paced):
            await engine.expect(episodes)

    async def finish(self, episode: EpisodeKey) -> None:
        if isinstance(self._engine, Paced):
            await self._engine.finish(episode)

    async def _engine_for(self, episode: Any) -> Engine:
        while self._engine is None:
            self._held.append((episode, turn := asyncio.get_running_loop().create_future()))
            await turn
        return self._engine

    def _count(self, change: int) -> None:
        self._running += change
        self._clock = self.busy_seconds, time.perf_counter() if self._running else None
        (self._is_idle.clear if self._running else self._is_idle.set)()


def _joined(parts: Sequence[Completion]) -> Completion:
    done = accumulate(len(part.ids) for part in parts)
    return replace(
        parts[-1],
        ids=[token for part in parts for token in part.ids],
        log_probs=[value for part in parts for value in part.log_probs],
        version=parts[0].version,
        resumed=tuple((count, part.version or 0) for count, part in zip(done, parts[1:], strict=False)),
    )
