"""What a demonstration searches for, worked out from a question, its gold answers and the retriever alone."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from search_r1.llm_agent.generation import LLMGenerationManager
from search_r1.warm_start.phrases import phrases
from verl.config.trainer_schema import WarmStartConfig
from verl.episodes.question import Question
from verl.episodes.turn import Call
from verl.utils.reward_score.qa_em import findable_answers, holds_answer

_MOST_TRIED = 48  # phrases that the retriever is asked about at one state


class QueryPlan(NamedTuple):
    queries: list[list[str]]  # for each turn: the query that continues, then others from the same state
    needs_answer: bool = True  # if not, the searches are worth showing even though they find nothing


def plan_queries(
    question: Question, manager: LLMGenerationManager, config: WarmStartConfig, randomness: random.Random
) -> QueryPlan:
    listed = question.metadata.get("search_queries")
    if isinstance(listed, list) and listed:
        return QueryPlan([[str(query)] for query in listed])
    if config.queries == "question":
        return QueryPlan([[question.as_query]])
    return QueryPlan(_explore(question, manager, config, randomness), needs_answer=config.queries == "confirmed")


def _explore(
    question: Question, manager: LLMGenerationManager, config: WarmStartConfig, randomness: random.Random
) -> list[list[str]]:
    """Search for the question, and then for phrases in sight until an answer shows or the searches run out."""
    first, answers = question.as_query, findable_answers(question.golden_answers)
    most = manager.config.budget.searches
    is_confirmed = config.queries == "confirmed"

    def search(queries: Sequence[str]) -> dict[str, Call]:
        return dict(zip(queries, map(manager.show, manager.batch_search(queries)), strict=True))

    def shuffled(queries: Sequence[str], count: int) -> list[str]:
        return randomness.sample(queries, min(count, len(queries)))

    def finds(call: Call) -> bool:
        return holds_answer(call.evidence, answers)

    in_sight = [phrase for phrase in phrases(question.as_query) if phrase != first]
    (last,) = search([first]).values()
    # That is the best guess at a first query, so only every other demonstration shows a second.
    plan = [[first, *shuffled(in_sight, 0 if is_confirmed else randomness.randrange(2))]]
    if is_confirmed and most == 1 and not finds(last):
        winners = [query for query, call in search(shuffled(in_sight, _MOST_TRIED)).items() if finds(call)]
        return [winners[: config.candidates]] if winners else plan
    while answers and not finds(last) and len(plan) < most:
        read = [phrase for hit in last.passages for phrase in phrases(hit.contents) if phrase in last.evidence]
        asked = {queries[0] for queries in plan}
        in_sight = [phrase for phrase in dict.fromkeys([*in_sight, *read]) if phrase not in asked]
        if not (results := search(shuffled(in_sight, _MOST_TRIED if is_confirmed else config.candidates))):
            break
        # Random queries are all trained alike. A lucky one continues, which gives an answer to demonstrate as well.
        queries = sorted(results, key=lambda query: not finds(results[query]))
        if is_confirmed:
            queries = [query for query in queries if finds(results[query])] or queries[:1]
        plan.append(queries[: config.candidates])
        last = results[queries[0]]
    return plan
