"""A reply that is gathered in parts and waits on disk, so that its size does not set the server's memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from retrieval.files import encode_json
from retrieval.passage import Hit

_BYTES_IN_MEMORY, _BYTES_A_SEND = 2**24, 2**20
_JSON = "application/json"


class Results:
    """Nothing is sent before the last search has ended, so that a failure still gets its status."""

    def __init__(self, with_scores: bool) -> None:
        self._with_scores, self._separator = with_scores, b""
        self._body = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._body.write(b'{"result": [')

    def add(self, found: Sequence[Sequence[Hit]]) -> None:
        try:
            for hits in found:
                self._body.write(self._separator + encode_json(list(map(self._shown, hits))))
                self._separator = b", "
            self._body.flush()
        except OSError as error:
            with suppress(OSError):  # Closing frees the space, and tries the failed write once more.
                self._body.close()
            raise HTTPException(507, f"No room for this reply ({error.strerror}). Free the server's TMPDIR.") from None

    def response(self, headers: Mapping[str, str]) -> Response:
        size = self._body.tell()
        if size <= _BYTES_A_SEND:
            return Response(b"".join(self._parts()), 200, headers, _JSON)
        return StreamingResponse(self._parts(), 200, {**headers, "Content-Length": str(size + 2)}, _JSON)

    def _parts(self) -> Iterator[bytes]:
        with self._body:
            self._body.seek(0)
            yield from iter(lambda: self._body.read(_BYTES_A_SEND), b"")
        yield b"]}"

    def _shown(self, hit: Hit) -> dict[str, Any]:
        return {"document": hit.document, "score": hit.score} if self._with_scores else hit.document
