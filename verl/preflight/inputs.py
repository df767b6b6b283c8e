"""Every check that needs no model. Nothing here imports torch, so a mistake is reported within seconds."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from retrieval.client import SearchClient, connect
from verl.config import Config, resolve_budget
from verl.config.loader import ENGINE_ARGS
from verl.config.tool_files import retriever_settings
from verl.data.question_sources import require_questions
from verl.episodes.question import Question
from verl.errors import UserError
from verl.hub import locate_model
from verl.preflight.machine import check_machine
from verl.preflight.questions import read_questions
from verl.preflight.searcher import check_searcher
from verl.runs.cached_reranker import CachedReranker
from verl.runs.resuming import RETRIEVER
from verl.secrets import HIDDEN


@dataclass(frozen=True)
class RunInputs:
    config: Config
    train_questions: Sequence[Question]
    val_questions: Sequence[Question]
    client: SearchClient | None
    contents: Mapping[str, str] = field(default_factory=dict)  # what the names stood for, for a resume to compare


def check_inputs(
    config: Config, *, train: bool, validate: bool, search: bool, checkpoint: Path | None = None, follow: bool = False
) -> RunInputs:
    """Read the splits that are asked for, and reach the retriever if there is a `search`. `follow` is for `connect`."""
    data = config.data
    resolve_budget(config)
    rollout = config.actor_rollout_ref.rollout
    if rollout.uses_servers and not rollout.urls and any(HIDDEN in each for each in rollout.engine_args):
        raise UserError(f"a saved configuration hides secrets: give {ENGINE_ARGS} again")
    check_machine(config)
    check_searcher(config)
    locate_model(config.actor_rollout_ref.model.path)
    splits = {"data.train_files": data.train_files} if train else {}
    splits |= {"data.val_files": data.val_files} if validate else {}
    for key, files in splits.items():
        if not files:
            raise UserError(f"there are no questions: set {key} to a parquet or JSONL file")
        for file in files:
            require_questions(file, key)
    tools = config.multi_turn.tool_config_path
    has_retriever = search and (not tools or retriever_settings(tools) is not None)
    client = _reach_retriever(config, follow) if has_retriever else None
    if search and config.agent.reading_tools:
        _require_documents(client)
    contents = {RETRIEVER: client.fingerprint or "unnamed"} if client else {}
    names = splits.get("data.train_files", ()), splits.get("data.val_files", ())
    questions = read_questions(config, *names, search, checkpoint)
    if config.agent.searcher:
        require_bare_questions([*questions.train, *questions.val], "a searcher")
    elif config.reader.model:
        require_bare_questions(questions.val, "the reader")
    return RunInputs(config, questions.train, questions.val, client, contents | questions.contents)


def require_bare_questions(questions: Sequence[Question], purpose: str) -> None:
    for question in questions:
        if question.is_whole_prompt and "<answer>" in question.text:
            raise UserError(
                f"row {question.id} has only a prompt, and {purpose} needs the question without its instructions: "
                "add a column named question"
            )


def _require_documents(client: SearchClient | None) -> None:
    """The first id that is asked for may have a large index read all its ids, so that is done here."""
    if not client:
        raise UserError("agent.reading_tools reads in the run's retriever: add the search tool to the tools file")
    try:
        with ThreadPoolExecutor(1) as pool:  # The caller may have an event loop of its own.
            pool.submit(asyncio.run, client.document("")).result()
    except UserError as error:
        raise UserError(
            "agent.reading_tools needs retriever.index, or `search-r1 serve --index DIR` with its route /document. "
            f"{error}"
        ) from None


def _reach_retriever(config: Config, follow: bool) -> SearchClient:
    retriever = config.retriever
    index = Path(retriever.index).expanduser() if retriever.index else None
    name = retriever.reranker
    client = connect(
        url=retriever.url,
        index=index,
        timeout=retriever.timeout,
        retries=retriever.retries,
        encoder=retriever.encoder,
        reranker=CachedReranker(name, config.reader.cache) if name and index else name,
        candidates=retriever.candidates,
        second_hop=retriever.second_hop,
        follow=follow,
    )
    client.check()
    return client
