"""Stream the rows of a user's file. The format is told from the bytes, never from the name."""

import codecs
import gzip
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

from retrieval.files.errors import UserError

_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_CHUNK_BYTES = 1 << 16
_NON_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    where: str  # "FILE, line 12" or "FILE, row 3", for messages


def read_records(path: Path) -> Iterator[Record]:
    """Yield the rows of a parquet file, or of JSONL or a JSON array (plain, in gzip, or in tar inside gzip)."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a JSONL or parquet file.")
    try:
        with path.open("rb") as stream:
            if stream.peek().startswith(_PARQUET_MAGIC):
                yield from _read_parquet(stream, str(path))
            else:
                yield from _read_stream(stream, str(path))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _read_parquet(stream: BufferedReader, name: str) -> Iterator[Record]:
    import pyarrow  # slow to import, and most commands never need it
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield Record(row, f"{name}, row {number}")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{name} is not a whole parquet file ({error}). Download or copy it again.") from error


def _read_stream(stream: BufferedReader, name: str) -> Iterator[Record]:
    if not stream.peek().startswith(_GZIP_MAGIC):
        yield from _read_json(stream, name)
        return
    with BufferedReader(cast(Any, gzip.GzipFile(fileobj=stream)), _CHUNK_BYTES) as inflated:
        if not inflated.peek().startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
            yield from _read_json(inflated, name)
            return
        with tarfile.open(fileobj=inflated, mode="r|") as archive:
            for member in archive:
                if member.isfile() and not Path(member.name).name.startswith("."):
                    yield from _read_json(cast(BufferedReader, archive.extractfile(member)), f"{name} ({member.name})")


def _read_json(stream: BufferedReader, name: str) -> Iterator[Record]:
    if stream.peek().startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    if stream.peek().lstrip().startswith(b"["):
        return _JsonArray(stream, name).records()
    return _read_lines(stream, name)


def _read_lines(stream: BufferedReader, name: str) -> Iterator[Record]:
    for number, line in enumerate(stream, start=1):
        if line.isspace():
            continue
        where = f"{name}, line {number}"
        try:
            value = json.loads(line.decode("utf-8"))
        except (ValueError, RecursionError) as error:
            raise _unreadable(where, error) from error
        yield _as_record(value, where)


class _JsonArray:
    """Reads one element at a time, so that a large array never sits in memory."""

    def __init__(self, stream: BufferedReader, name: str) -> None:
        self._stream = stream
        self._name = name
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._json = json.JSONDecoder()
        self._text = ""
        self._position = 0

    def records(self) -> Iterator[Record]:
        number = 1
        try:
            self._expect("[")
            while self._peek() != "]":
                if number > 1:
                    self._expect(",")
                yield _as_record(self._element(), f"{self._name}, row {number}")
                number += 1
            self._expect("]")
            if self._peek():
                raise ValueError("text follows the end of the array")
        except UnicodeDecodeError as error:  # decoding runs a chunk ahead of the rows, so the row is unknown
            raise _unreadable(self._name, error) from error
        except (ValueError, RecursionError) as error:
            raise _unreadable(f"{self._name}, row {number}", error) from error

    def _element(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._position = self._json.raw_decode(self._text, self._position)
                return value
            except json.JSONDecodeError:
                if not self._read_more():
                    raise

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise ValueError(f"Expecting '{character}'")
        self._position += 1

    def _peek(self) -> str:
        """Move to the next visible character and return it, or "" at the end of the file."""
        while not (visible := _NON_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = visible.start()
        return visible.group()

    def _read_more(self) -> bool:
        unread = self._text[self._position :]
        chunk = self._stream.read(max(_CHUNK_BYTES, len(unread)))  # doubling keeps a huge element linear in time
        self._text, self._position = unread + self._utf8.decode(chunk, final=not chunk), 0
        return bool(chunk)


def _as_record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{where}: found {type(value).__name__}. Write each row as an object, like {{"key": "value"}}.')
    return Record(value, where)


def _unreadable(where: str, error: Exception) -> UserError:
    if isinstance(error, UnicodeDecodeError):
        return UserError(f"{where}: the bytes are not UTF-8 text. Save the file as UTF-8 JSONL, or as parquet.")
    reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
    return UserError(
        f"{where}: cut short or not JSON ({reason}). Mend or remove it; the file must hold one JSON object a line, "
        "or one array of objects."
    )
