"""The event loop of a run's episodes, which outlives a batch."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_SECONDS_TO_STOP = 10


class EventLoop:
    """It runs on the caller's thread, until work is started that must go on while the caller trains."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread: threading.Thread | None = None
        weakref.finalize(self, _close, self._loop)

    @property
    def is_in_background(self) -> bool:
        return self._thread is not None

    def run(self, work: Coroutine[Any, Any, _Result], timeout: float | None = None) -> _Result:
        """A failure ends all other work too. `timeout` holds in the background, where Python can stop waiting."""
        try:
            result = self.start(work).result(timeout) if self._thread else self._runner.run(work)
        except BaseException:
            self.stop()
            raise
        if not self._thread:
            self.stop()
        return result

    def start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        if not self._thread:
            self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def stop(self) -> None:
        """Cancel all that still runs. An interrupt is raised again by each task above it."""
        if thread := self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join(_SECONDS_TO_STOP)
            self._thread = None
            if thread.is_alive():  # A user's code blocks it, so it is left behind.
                self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                self._loop = self._runner.get_loop()
        while left := asyncio.all_tasks(self._loop):
            for task in left:
                task.cancel()
            with suppress(KeyboardInterrupt):
                self._loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))


def _close(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():
        loop.close()
