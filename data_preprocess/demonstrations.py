"""Demonstrations for the warm start: a scripted policy plays the real episode loop against the real retriever."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from retrieval.files import UserError
from search_r1.llm_agent.builder import Agent
from search_r1.llm_agent.generation import LLMGenerationManager
from verl.engine import GREEDY, Engine, Request
from verl.trajectory import SEARCH, Question, Trajectory
from verl.utils.console import say
from verl.utils.reward_score.qa_em import holds_answer
from verl.workers.rollout.scripted import ScriptedEngine

Script = Callable[[Trajectory], str]  # an episode so far -> the text of its next turn

_BATCH = 256


def collect_demonstrations(agent: Agent, questions: Sequence[Question], count: int) -> list[Trajectory]:
    """Search for the question (or for each of `metadata.search_queries`), then give a gold answer.

    Only episodes whose passages show that answer are kept: the rest would teach the model to make answers up.
    """
    dialect = agent.manager.dialect
    if SEARCH not in agent.toolbox.schemas:
        raise UserError(
            "the warm start demonstrates the tool named search, and there is none: add it to the tools file"
        )

    def script(trajectory: Trajectory) -> str:
        (queries, thoughts), turn = _plan(trajectory.question), len(trajectory.turns)
        if turn < len(queries):
            return dialect.write_search(thoughts[turn], queries[turn])
        return dialect.write_answer(thoughts[-1], _shown_answer(trajectory) or "")

    kept: list[Trajectory] = []
    for start in range(0, len(questions), _BATCH):
        played = play_script(agent, questions[start : start + _BATCH], script)
        kept += [trajectory for trajectory in played if trajectory.answer and not trajectory.has_invalid_turn]
        if len(kept) >= count:
            break
    if not kept:
        raise UserError(
            "no search showed a training question's gold answer, so there is nothing to demonstrate: check that the "
            "index covers these questions, or raise retriever.topk, data.max_obs_length or data.max_response_length"
        )
    if len(kept) < count:
        say(f"a search shows the answer to {len(kept)} of {len(questions)} questions; the warm start uses those")
    for group, trajectory in enumerate(kept):
        trajectory.group = group
    return kept[:count]


def play_script(agent: Agent, questions: Sequence[Question], script: Script) -> list[Trajectory]:
    prompts = agent.manager.make_prompts(questions, GREEDY, seed=0)
    episodes: dict[Hashable, Trajectory] = {(each.group, each.sample): each for each in prompts.trajectories}

    def next_turn(request: Request) -> list[int]:
        return agent.tokenizer.encode(script(episodes[request.episode])) + agent.manager.dialect.end_of_turn

    owner = _ScriptOwner(ScriptedEngine(next_turn, agent.tokenizer))
    manager = LLMGenerationManager(agent.tokenizer, owner, agent.manager.config, agent.toolbox, agent.interactions)
    return manager.run_llm_loop(prompts).trajectories


@dataclass(frozen=True)
class _ScriptOwner:
    engine: Engine

    def sampling(self) -> AbstractContextManager[Engine]:
        return nullcontext(self.engine)


def _plan(question: Question) -> tuple[list[str], list[str]]:
    """The queries, and the thought before each of them and before the answer."""
    metadata = question.metadata
    listed = metadata.get("search_queries")
    queries = [str(query) for query in listed] if isinstance(listed, list) and listed else [question.as_query]
    first = metadata.get("first_thought") or (
        "I can look this up directly." if len(queries) == 1 else "This takes several steps."
    )
    return queries, [str(first), *["This takes another step."] * (len(queries) - 1), "I can answer now."]


def _shown_answer(trajectory: Trajectory) -> str | None:
    shown = " ".join(call.evidence for call in trajectory.searches)
    return next((gold for gold in trajectory.question.golden_answers if holds_answer(shown, [gold])), None)
