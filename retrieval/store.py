"""Passages on disk, fetched by row number. Opening a store reads nothing, whatever its size."""

import hashlib
import json
import mmap
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from retrieval.passage import Hit

_PASSAGES_FILE = "passages.jsonl"
_OFFSETS_FILE = "offsets.bin"  # where each line starts, then where the last one ends
_OFFSET = struct.Struct("<Q")
_SPAN = struct.Struct("<QQ")

# A row's extra fields may hold dates or NaN, which a JSON reply cannot carry: they become text and null.
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def write_store(passages: Iterable[dict[str, Any]], folder: Path) -> str:
    """Stream `passages` into a new folder, and return their SHA-256."""
    folder.mkdir()
    digest = hashlib.sha256()
    end = 0
    with (folder / _PASSAGES_FILE).open("wb") as lines, (folder / _OFFSETS_FILE).open("wb") as offsets:
        offsets.write(_OFFSET.pack(end))
        for passage in passages:
            line = _ENCODER.encode(passage).encode("utf-8", "replace") + b"\n"
            digest.update(line)
            end += lines.write(line)
            offsets.write(_OFFSET.pack(end))
    return digest.hexdigest()


class PassageStore:
    """Safe to share between threads. Raises OSError or ValueError if its files are missing or cut short."""

    def __init__(self, folder: Path) -> None:
        self._lines = _map(folder / _PASSAGES_FILE)
        self._offsets = _map(folder / _OFFSETS_FILE)
        if self._offsets[-_OFFSET.size :] != _OFFSET.pack(len(self._lines)):
            raise ValueError(f"{_PASSAGES_FILE} does not match {_OFFSETS_FILE}")

    def __len__(self) -> int:
        return len(self._offsets) // _OFFSET.size - 1

    def hit(self, row: int, score: float) -> Hit:
        fields = self._read(row)
        return Hit(fields.pop("id"), fields.pop("contents"), score, extra=fields)

    def contents(self) -> Iterator[str]:
        """Every passage's contents, in row order."""
        return (self._read(row)["contents"] for row in range(len(self)))

    def _read(self, row: int) -> dict[str, Any]:
        start, end = _SPAN.unpack_from(self._offsets, row * _OFFSET.size)
        fields: dict[str, Any] = _DECODER.decode(self._lines[start:end].decode("utf-8"))
        return fields


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
