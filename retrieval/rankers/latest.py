"""An index that is opened again once `search-r1 index` has updated it, so that no deleted document is given out."""

import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from retrieval.passage import Hit
from retrieval.rankers.index import MANIFEST, open_index
from retrieval.rankers.retriever import RankedStore

_Form = TypeVar("_Form")


class Reopener(Generic[_Form]):
    """Make it before the index is first opened, so that an update in between is noticed."""

    def __init__(
        self, manifest: Path, open_form: Callable[[], _Form], close_form: Callable[[_Form], None] = lambda _: None
    ) -> None:
        self._manifest, self._open, self._close = manifest, open_form, close_form
        self._seen = self._state()

    def if_updated(self) -> _Form | None:
        while (state := self._state()) not in (None, self._seen):
            self._seen = state
            try:
                form = self._open()
            except Exception as error:  # Even a lack of memory must not stop the serving.
                cause = str(error) or type(error).__name__
                print(f"warning: the former index is still served: {cause}", file=sys.stderr)
                continue
            if self._state() == state:
                return form
            self._close(form)  # The folder was replaced meanwhile, so it may hold parts of two indexes.
        return None

    def _state(self) -> tuple[int, int] | None:
        try:
            facts = self._manifest.stat()
        except OSError:  # The folder is absent for a moment while it is replaced.
            return None
        return facts.st_ino, facts.st_mtime_ns


class LatestIndex:
    """The first search after an update waits for it to open. One that is under way ends on the former files."""

    def __init__(self, folder: Path, encoder: str | None = None) -> None:
        absolute = folder.absolute()
        self._reopener = Reopener(absolute / MANIFEST, lambda: open_index(absolute, encoder))
        self._opened = open_index(folder, encoder)
        self._lock = threading.Lock()

    @property
    def fingerprint(self) -> str:
        return self._opened.fingerprint

    @property
    def passages(self) -> int:
        return self._opened.passages

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        return self._latest().search(queries, topk)

    def document(self, passage_id: str) -> list[Hit]:
        return self._latest().document(passage_id)

    def _latest(self) -> RankedStore:
        with self._lock:
            self._opened = self._reopener.if_updated() or self._opened
            return self._opened
