"""Serve a retriever over Search-R1's HTTP protocol."""

import errno
import socket
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field

from retrieval.files import UserError, encode_json
from retrieval.index import Retriever, open_index
from retrieval.passage import Hit


class RetrieveRequest(BaseModel):
    queries: list[str]
    topk: int | None = Field(default=None, ge=0)  # missing, null and 0 all mean the server's default
    return_scores: bool = False


def create_app(retriever: Retriever, default_topk: int = 3) -> FastAPI:
    if default_topk < 1:
        raise UserError(f"--topk is {default_topk}. Ask for at least 1 passage.")
    app = FastAPI(title="Search-R1 retriever")

    @app.post("/retrieve")
    def retrieve(request: RetrieveRequest) -> Response:  # not async, so FastAPI runs it on a worker thread
        found = retriever.search(request.queries, request.topk or default_topk)
        return _reply({"result": [[_as_json(hit, request.return_scores) for hit in hits] for hits in found]})

    @app.get("/health")
    async def health() -> Response:  # async, so it answers while searches hold every worker thread
        return _reply({"status": "ok", "passages": len(retriever), "fingerprint": retriever.fingerprint})

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> Response:
        # FastAPI's own reply echoes the input, and turns into a 500 when that cannot be encoded.
        detail = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in error.errors()]
        return _reply({"detail": detail}, status_code=422)

    return app


def serve(index: Path, host: str = "127.0.0.1", port: int = 8000, topk: int = 3) -> None:
    """Answer requests until interrupted. Port 0 picks a free port."""
    retriever = open_index(index)
    app = create_app(retriever, topk)
    with _listen(host, port) as listener:
        address = f"[{host}]" if listener.family == socket.AF_INET6 else host
        url = f"http://{address}:{listener.getsockname()[1]}/retrieve"
        print(f"Serving {len(retriever):,} passages at {url}", file=sys.stderr, flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run(sockets=[listener])


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UserError(f"--port is {port}. Choose one from 1 to 65535.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Stop the server that holds it, or pass another --port.") from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a short reply waits for a delayed ACK
    return listener


def _as_json(hit: Hit, with_score: bool) -> dict[str, Any]:
    document = {"id": hit.id, "contents": hit.contents, **hit.extra}
    return {"document": document, "score": hit.score} if with_score else document


def _reply(body: dict[str, Any], status_code: int = 200) -> Response:
    return Response(encode_json(body), status_code, media_type="application/json")
