"""An index that is opened again once `search-r1 index` has updated it, so that no deleted document is given out."""

import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from retrieval.passage import Hit
from retrieval.rankers.index import MANIFEST, open_index
from retrieval.rankers.retriever import RankedStore


class LatestIndex:
    """The first search after an update waits for it to open. One that is under way ends on the former files."""

    def __init__(self, folder: Path, encoder: str | None = None) -> None:
        self._folder, self._encoder = folder.absolute(), encoder
        self._seen = file_state(folder / MANIFEST)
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
            # If the folder is replaced while it opens, parts of two indexes may be held, and it is opened once more.
            while (state := file_state(self._folder / MANIFEST)) not in (None, self._seen):
                self._seen = state
                try:
                    opened = open_index(self._folder, self._encoder)
                except Exception as error:  # Even a lack of memory must not fail the search.
                    warn_of_the_former(error)
                    continue
                if file_state(self._folder / MANIFEST) == state:
                    self._opened = opened
            return self._opened


def file_state(manifest: Path) -> tuple[int, int] | None:
    try:
        facts = manifest.stat()
    except OSError:  # The folder is absent for a moment while it is replaced.
        return None
    return facts.st_ino, facts.st_mtime_ns


def warn_of_the_former(error: Exception) -> None:
    print(f"warning: the former index is still served: {str(error) or type(error).__name__}", file=sys.stderr)
