"""`serve` and `mcp`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from retrieval import retrieval_server
from retrieval.rankers.latest import LatestIndex
from retrieval.rankers.retriever import TOKEN_VARIABLE, Retriever
from retrieval.server import listening
from retrieval.server.routes import MAX_BODY_BYTES, Gate
from retrieval.server.service import Service
from search_r1.llm_agent.policy import Policy
from search_r1.serving.searcher import open_searcher
from verl.config.devices import visible_gpus
from verl.errors import UserError, require_package

_NOT_WITH_A_SEARCHER = ("web", "corpus_path", "faiss_gpu", "pooling_method", "retriever_name")


def serve(
    searcher: str | None,
    url: str | None,
    settings: Sequence[str],
    served_name: str | None,
    tokenizer: str | None,
    **flags: Any,
) -> None:
    policy = Policy(searcher or "", served_name, tokenizer, "--searcher")
    if not searcher:
        _refuse_a_searchers([*settings, *(["--url"] if url else [])])
        return retrieval_server.run(**flags)
    if other := next(filter(flags.get, _NOT_WITH_A_SEARCHER), None):
        raise UserError(f"with --{other}, serve that retriever by itself, and name it to the searcher with --url")
    if url and flags["index"]:
        raise UserError("give --index or --url, not both")
    fixed = {f"retriever.{key}": flags[key] for key in ("encoder", "reranker", "second_hop") if flags[key]}
    fixed |= {"retriever.candidates": flags["candidates"]} if flags["reranker"] else {}
    config = policy.config(flags["index"], url, settings, fixed, lambda _: None)
    index = Path(config.retriever.index) if config.retriever.index else None
    on_a_gpu = not policy.is_served and config.trainer.device != "cpu" and visible_gpus() > 0
    manifest = retrieval_server.followed_file(index, flags["follow"], on_a_gpu)
    opened: dict[Service, ExitStack] = {}

    def open_service() -> Service:
        stack = ExitStack()
        retriever = stack.enter_context(open_searcher(policy, flags["index"], url, settings, fixed))
        service = Service(retriever, cache_mb=max(flags["cache_mb"], 0), max_waiting=flags["max_waiting"])
        opened[service] = stack
        return service

    def close_service(service: Service) -> None:
        opened.pop(service, ExitStack()).close()

    try:
        address = flags["host"], flags["port"]
        listening.serve(open_service, *address, flags["topk"], flags["allow_no_token"], manifest, close_service)
    finally:
        for service in list(opened):
            close_service(service)


def mcp(
    index: Path | None,
    searcher: str | None,
    topk: int,
    host: str,
    port: int | None,
    allow_no_token: bool,
    settings: Sequence[str],
    served_name: str | None,
    tokenizer: str | None,
) -> None:
    policy = Policy(searcher or "", served_name, tokenizer, "--searcher")
    require_package("mcp", "search-r1 mcp")
    if port is not None:
        listening.check_port(host, port, TOKEN_VARIABLE, allow_no_token)

    from search_r1.serving.mcp_server import create_server

    with ExitStack() as opened:
        if searcher:
            retriever: Retriever = opened.enter_context(open_searcher(policy, index, None, settings, follow=True))
        elif index:
            _refuse_a_searchers(settings)
            retriever = LatestIndex(index)
        else:
            raise UserError("there is nothing to serve: give --index or --searcher")
        # A cache would go on giving out a deleted document.
        tools = create_server(Service(retriever, cache_mb=0), topk, bool(searcher))
        if port is None:
            return tools.run("stdio")
        app = Gate(tools.streamable_http_app(host=host), listening.read_token(TOKEN_VARIABLE), [], MAX_BODY_BYTES)
        listening.run_app(app, host, port, "MCP ", "mcp")


def _refuse_a_searchers(arguments: Sequence[str]) -> None:
    if arguments:
        raise UserError(f"{arguments[0]} is unknown, or needs --searcher: see --help")
