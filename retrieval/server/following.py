"""A server that moves to its index's new form when `search-r1 index` has updated it.

A client that sends the fingerprint it began with, as a trainer does, stays on that form until it falls silent.
"""

import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from retrieval.rankers.latest import Reopener
from retrieval.rankers.retriever import FINGERPRINT_HEADER

_POLL_SECONDS = 1.0
_HELD_SECONDS = 3600.0  # longer than a run takes between two searches


@dataclass(eq=False)
class Opened:
    app: ASGIApp
    fingerprint: str | None
    close: Callable[[], None]
    requests: int = 0  # under way
    held_until: float = -math.inf


class Following:
    """A request ends on the app that it began on, whose files stay open though they are deleted."""

    def __init__(self, open_app: Callable[[], Opened], manifest: Path) -> None:
        self._folder = manifest.parent
        self._reopener = Reopener(manifest, open_app, lambda form: form.close())
        self._forms = [open_app()]  # the newest first
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="following", daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # A lifespan would keep the first form in memory for ever.
            return
        wanted = Headers(scope=scope).get(FINGERPRINT_HEADER)
        with self._lock:
            form = next((each for each in self._forms if each.fingerprint == wanted), self._forms[0])
            form.requests += 1
        try:
            await form.app(scope, receive, send)
        finally:
            with self._lock:
                form.requests -= 1
                if wanted:
                    form.held_until = time.monotonic() + _HELD_SECONDS

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._close_unused()
            self._move()

    def _move(self) -> None:
        if form := self._reopener.if_updated():
            with self._lock:
                self._forms.insert(0, form)
            print(f"Now serving the updated {self._folder}.", file=sys.stderr, flush=True)

    def _close_unused(self) -> None:
        with self._lock:
            unused = [each for each in self._forms[1:] if not each.requests and each.held_until < time.monotonic()]
            self._forms = [each for each in self._forms if each not in unused]
        for form in unused:
            form.close()
