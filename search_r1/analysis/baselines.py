"""Retrieval with no training, which a searcher has to beat with as many passages and the same reader."""

import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from retrieval.client import SearchClient
from retrieval.passage import Hit
from retrieval.rankers.rerank import Reranker
from retrieval.rankers.second_hop import in_turns, second_query
from verl.config import Config
from verl.console import progress_bar
from verl.episodes.question import Question
from verl.episodes.trajectory import (
    Episode,
    Handover,
    StopReason,
)
from verl.episodes.turn import SEARCH, Call
from verl.runs.cached_reranker import CachedReranker
from verl.utils.reward_score.handover import evidence_in
from verl.utils.reward_score.qa_em import findable_answers

_QUESTIONS_AT_ONCE = 32


class Rankings(NamedTuple):
    hits: list[list[Hit]]  # for each question
    seconds: float  # for all


def clock(reranker: Reranker | None) -> float:
    """It also runs on for the time that the reranker's cache spares, so a cost is the same with and without one."""
    return time.perf_counter() + (reranker.saved_seconds if reranker else 0.0)


def timed(search: Callable[[], list[list[Hit]]], reranker: Reranker | None = None) -> Rankings:
    start = clock(reranker)
    hits = search()
    return Rankings(hits, clock(reranker) - start)


class Baselines:
    """The question's own hits, the same reranked, and each with an untrained second hop."""

    def __init__(self, client: SearchClient, config: Config) -> None:
        self._client = client.plain()
        retriever, own = config.retriever, config.baselines
        self._reranker = client.reranker
        if own.reranker and not client.reranker:
            self._reranker = CachedReranker(own.reranker, config.reader.cache)
        self._candidates = max(own.candidates, retriever.candidates if retriever.reranker else 0)

    def rank(self, questions: Sequence[Question], depth: int) -> dict[str, Rankings]:
        queries = [question.as_query for question in questions]
        rankings = {"plain": timed(lambda: self._client.search_now(queries, depth))}
        rankings["second_hop"] = self._with_second_hop(queries, rankings["plain"], depth)
        if reranker := self._reranker:
            rankings["reranked"] = timed(lambda: self._reranked(reranker, queries, depth), reranker)
            rankings["reranked_second_hop"] = self._with_second_hop(queries, rankings["reranked"], depth)
        return rankings

    def _reranked(self, reranker: Reranker, queries: Sequence[str], depth: int) -> list[list[Hit]]:
        ranked: list[list[Hit]] = []
        with progress_bar("Reranking", len(queries), "question") as bar:
            for start in range(0, len(queries), _QUESTIONS_AT_ONCE):
                part = queries[start : start + _QUESTIONS_AT_ONCE]
                ranked += reranker.rerank(part, self._client.search_now(part, max(depth, self._candidates)), depth)
                bar.update(len(part))
        return ranked

    def _with_second_hop(self, queries: Sequence[str], first: Rankings, depth: int) -> Rankings:
        def search() -> list[list[Hit]]:
            second = self._client.search_now(list(map(second_query, queries, first.hits)), depth)
            return [in_turns(*each, depth) for each in zip(first.hits, second, strict=True)]

        hits, seconds = timed(search)
        return Rankings(hits, first.seconds + seconds)


def handed_over(questions: Sequence[Question], found: Sequence[Sequence[Hit]] | None, count: int) -> list[Episode]:
    """Episodes with no policy, which only wait for the reader. With nothing `found`, it answers from memory."""
    episodes = []
    for group, question in enumerate(questions):
        passages = tuple(found[group][:count]) if found else ()
        context = Call(SEARCH, question.as_query, executed=True, passages=passages) if found else None
        episodes.append(
            Episode(question, group, context=context, handover=Handover(passages), stop_reason=StopReason.ANSWER)
        )
    return episodes


def recall_at(questions: Sequence[Question], found: Sequence[Sequence[Hit]], depths: Sequence[int]) -> dict[str, float]:
    """Each recall is over the questions that can have it: no passage can show an answer of yes or no."""
    pairs = list(zip(questions, found, strict=True))
    kinds = {
        "answer_recall": ("answer", [pair for pair in pairs if findable_answers(pair[0].golden_answers)]),
        "gold_recall": ("gold_passage", [pair for pair in pairs if pair[0].gold_passage_ids]),
    }
    return {
        f"{name}@{k}": fmean(evidence_in(question, hits[:k])[kind] for question, hits in judged)
        for name, (kind, judged) in kinds.items()
        if judged
        for k in depths
    }
