"""Picks each question's scorer, and sums its terms into the trajectory's reward."""

from collections.abc import Callable, Iterable

from verl.trajectory import Trajectory
from verl.utils.console import say
from verl.utils.reward_score import qa_em

Scorer = Callable[[Trajectory], dict[str, float]]

_QA_SOURCES = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle", "squad")
_SCORERS: dict[str, Scorer] = dict.fromkeys(
    (*_QA_SOURCES, "web_questions", "strategyqa", "encyclopedia_one_hop", "encyclopedia_two_hop"), qa_em.compute_score
)


class RewardManager:
    def __init__(self) -> None:
        self._scorers = dict(_SCORERS)

    def __call__(self, trajectories: Iterable[Trajectory]) -> None:
        for trajectory in trajectories:
            trajectory.reward_terms = self._select_rm_score_fn(trajectory.question.data_source)(trajectory)
            trajectory.reward = sum(trajectory.reward_terms.values())

    def _select_rm_score_fn(self, data_source: str) -> Scorer:
        name = data_source.removeprefix("searchR1_")
        if name not in self._scorers:
            say(f"data_source {data_source!r} has no scorer of its own, so it is scored by exact match")
            self._scorers[name] = qa_em.compute_score
        return self._scorers[name]
