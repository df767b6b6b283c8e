"""Bytes as text, in the encodings that people's files come in."""

import codecs
import re
import sys
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any

from retrieval.files.errors import UserError

MAX_ROW_CHARACTERS = 2**28  # QuAC's whole training set is one line of a quarter of this
SAMPLE_BYTES = 2**16
_MAX_SETTINGS_BYTES = 2**20

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_HIGH_BYTES = re.compile(rb"[\x80-\xff]+")
_COMMON_CHINESE = re.compile(rb"(?:[\xa1-\xf7][\xa1-\xfe]){2,}")


class Text:
    """A stream that names the line at which its bytes stop being text."""

    def __init__(self, stream: "BufferedReader[Any]", name: str) -> None:
        sample = stream.peek(SAMPLE_BYTES)[:SAMPLE_BYTES]
        self.name, self.line_number = name, 0
        self._encoding = _guess_encoding(sample, name)
        self.start = sample.decode(self._encoding, "replace")
        self._stream = TextIOWrapper(stream, self._encoding, "surrogateescape", newline="")

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line_number}"

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        self.line_number += 1
        try:
            line = self._stream.readline(MAX_ROW_CHARACTERS + 1)
        except UnicodeError:
            raise self._undecodable(self.where) from None
        if not line:
            raise StopIteration
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(self.where)
        if not line.isascii() and _UNDECODED.search(line):
            raise self._undecodable(self.where)
        return line

    def read(self, size: int) -> str:
        try:
            chunk = self._stream.read(size)
        except UnicodeError:
            raise self._undecodable(self.name) from None
        if _UNDECODED.search(chunk):
            raise self._undecodable(self.name)
        return chunk

    def _undecodable(self, where: str) -> UserError:
        encoding = self._encoding.removesuffix("-sig").upper()
        return UserError(f"{where}: the bytes are not {encoding} text. Save the whole file as UTF-8.")


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line of a plain text file, with its place."""
    try:
        with BufferedReader(path.open("rb", buffering=0), SAMPLE_BYTES) as stream:
            text = Text(stream, str(path))
            yield from ((line.rstrip("\r\n"), text.where) for line in text)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_text(path: Path) -> str:
    """A small file of settings, whole."""
    if path.is_file() and path.stat().st_size > _MAX_SETTINGS_BYTES:
        raise UserError(f"{path} is over the limit of {_MAX_SETTINGS_BYTES:,} bytes for settings. Check the path.")
    return "".join(f"{line}\n" for line, _ in read_lines(path))


def encodable(text: str) -> str:
    """Without half of an emoji, which JSON can spell and UTF-8 cannot."""
    return text.encode("utf-8", "replace").decode()


def too_long(where: str) -> UserError:
    return UserError(f"{where} is over the limit of {MAX_ROW_CHARACTERS:,} characters. Write one row a line.")


def _guess_encoding(sample: bytes, name: str) -> str:
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark):
            return encoding
    if sample[:2].count(0) == 1 and sample.count(0) > len(sample) // 20:
        return "utf-16-be" if sample[0] == 0 else "utf-16-le"
    decoded = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    runs = _HIGH_BYTES.findall(sample)
    high = sum(map(len, runs))
    # Other encodings seldom spell UTF-8 by chance, so a file that mostly does is UTF-8 with damage.
    if len(_UNDECODED.findall(decoded)) <= high // 4:
        return "utf-8"
    if sum(map(len, _COMMON_CHINESE.findall(sample))) > 0.7 * high:
        encoding = "gb18030"
    elif sum(len(run) for run in runs if len(run) <= 2) > 0.7 * high and b"\0" not in sample:
        encoding = "windows-1252"
    else:
        return "utf-8"
    print(f"{name} is not UTF-8, and is read as {encoding}. If that is wrong, save it as UTF-8.", file=sys.stderr)
    return encoding
