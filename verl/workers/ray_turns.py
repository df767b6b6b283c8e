"""Turns on their way to a worker's engine and back. They travel in batches, as a call costs more than a short turn."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from ray.exceptions import RayError

from verl.engine import Completion, Engine, EpisodeKey, Request
from verl.errors import stalled
from verl.workers.ray_errors import explained


class RemoteEngine:
    """The driver's side."""

    def __init__(self, worker: Any, name: str, timeout: float | None) -> None:
        self._worker, self._name, self._timeout = worker, name, timeout
        self._numbers = count()
        self._unsent: dict[int, Request] = {}
        self._waiting: dict[int, asyncio.Future[Completion]] = {}
        self._calls: set[asyncio.Task[None]] = set()

    async def generate(self, request: Request) -> Completion:
        number = next(self._numbers)
        result = self._waiting[number] = asyncio.get_running_loop().create_future()
        if not self._unsent:  # The others of this turn of the loop join it.
            self._calls.add(call := asyncio.create_task(self._exchange()))
            call.add_done_callback(self._calls.discard)
        self._unsent[number] = replace(request, on_token=None)
        try:
            return request.streamed(await result)
        finally:
            del self._waiting[number]
            self._unsent.pop(number, None)

    async def expect(self, episodes: Sequence[EpisodeKey]) -> None:
        await self._result(self._worker.pace.remote("expect", episodes))

    async def finish(self, episode: EpisodeKey) -> None:
        await self._result(self._worker.pace.remote("finish", episode))

    async def interrupt(self) -> None:
        await self._result(self._worker.interrupt.remote())

    async def _exchange(self) -> None:
        try:
            while not all(result.done() for result in self._waiting.values()):
                requests, self._unsent = self._unsent, {}
                if not (completions := await self._result(self._worker.exchange.remote(requests))):
                    return  # A later call waits for the rest.
                for number, completion in completions.items():
                    if number in self._waiting and not self._waiting[number].done():
                        self._waiting[number].set_result(completion)
        except Exception as error:
            for result in self._waiting.values():
                if not result.done():
                    result.set_exception(error)

    async def _result(self, reply: Any) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                return await reply
        except RayError as error:
            raise explained(error, self._name) from None
        except TimeoutError:
            raise stalled(f"{self._name} has not answered", self._timeout or 0) from None


class Turns:
    """The worker's side."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turns: dict[int, asyncio.Task[Completion]] = {}
        self._has_news = asyncio.Event()
        self._calls = 0

    async def exchange(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """Start these turns, and wait until any have ended. A later call takes over the waiting."""
        for number, request in requests.items():
            self._turns[number] = turn = asyncio.create_task(self._engine.generate(request))
            turn.add_done_callback(lambda _: self._has_news.set())
        call = self._calls = self._calls + 1
        self._has_news.set()
        while call == self._calls and self._turns:
            if ended := [number for number, turn in self._turns.items() if turn.done()]:
                return {number: self._turns.pop(number).result() for number in ended}
            self._has_news.clear()
            await self._has_news.wait()
        return {}

    async def cancel(self) -> None:
        turns, self._turns = self._turns, {}
        for turn in turns.values():
            turn.cancel()
        await asyncio.gather(*turns.values(), return_exceptions=True)
