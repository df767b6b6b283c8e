"""A trained searcher as a retriever: a query is a question, and its hits are the passages that it hands over."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retrieval.client import SearchClient
from retrieval.files import short_digest
from retrieval.passage import Hit, interleave
from retrieval.rankers.models import model_identity
from search_r1.llm_agent.policy import Policy
from verl.config import Config
from verl.console import say
from verl.episodes.handover import RANKED, searchers_handover
from verl.episodes.segment import Author
from verl.errors import UserError
from verl.hub import locate_model
from verl.preflight.inference import reach_inputs
from verl.runs.agent_settings import agent_settings

if TYPE_CHECKING:
    from search_r1.serving.episodes import SharedEngine


class Searcher:
    """Any thread may call it, and all episodes share the engine's batches."""

    passages = None

    def __init__(self, engine: "SharedEngine", client: SearchClient, config: Config) -> None:
        self.config = config
        self.client = client
        self._engine = engine
        model = locate_model(config.actor_rollout_ref.model.path)
        # Where the index lies, and who reads, change no passage.
        settings = agent_settings(config, (), "").items()
        acting = {key: value for key, value in settings if not key.startswith(("retriever.", "reader."))}
        weights = str(engine.server or model_identity(model) or model)
        self.fingerprint = short_digest(client.fingerprint, weights, acting, config.retriever.topk)
        self.counts = Counter(questions=0, searches=0, tokens=0, fallbacks=0)

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        async def search_all() -> list[list[Hit]]:
            return await asyncio.gather(*(self._search(query, topk) for query in queries))

        return asyncio.run(search_all())

    def document(self, passage_id: str) -> list[Hit]:
        return asyncio.run(self.client.document(passage_id))

    async def _search(self, question: str, topk: int) -> list[Hit]:
        from search_r1.serving.conversation import BadQuestion

        hits: Sequence[Hit] = ()
        try:
            episode = await self._engine.run(question, (), lambda _: None)
        except BadQuestion:  # It is empty, or longer than a prompt may be.
            self.counts.update(questions=1, fallbacks=1)
        else:
            handover = searchers_handover(episode, min(topk, RANKED))
            hits, tokens = handover.passages, sum(map(episode.tokens_by, Author))
            self.counts.update(questions=1, searches=len(episode.searches), tokens=tokens, fallbacks=handover.fell_back)
        if len(hits) < topk:
            hits = [*hits, *await self._engine.search(question, topk)]
        # The searches' own scores cannot be compared, and a client may sort by score.
        ranked = enumerate(islice(interleave([hits]), topk), start=1)
        return [replace(hit, score=round(1 / rank, 6)) for rank, hit in ranked]


@contextmanager
def open_searcher(
    policy: Policy,
    index: Path | None,
    url: str | None,
    settings: Sequence[str],
    fixed: Mapping[str, Any] | None = None,
    follow: bool = False,
) -> Iterator[Searcher]:
    """Its prompt, budgets and retriever default to those that it was trained with."""
    config = policy.config(index, url, settings, {"reader.model": None, **(fixed or {})}, say)
    if not config.agent.searcher:
        raise UserError(f"{policy} was not trained as a searcher: train one with --config-name=searcher")
    inputs = reach_inputs(config, "search", validate=False, follow=follow)
    assert inputs.client
    server = policy.reach(config)

    from search_r1.serving.episodes import SharedEngine

    with policy.running(inputs, server) as agent, closing(SharedEngine(agent, config)) as engine:
        yield Searcher(engine, inputs.client, config)
