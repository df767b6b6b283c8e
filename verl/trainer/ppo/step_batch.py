"""Filling a step's batch. Groups that could not be scored are left out, and flat ones may be replaced."""

import sys
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from verl.config import Config
from verl.engine import derive_seed
from verl.episodes.branch_points import is_flat, without_paraphrases
from verl.episodes.question import Question
from verl.episodes.trajectory import (
    Episode,
    grouped,
    with_branches,
)
from verl.protocol import DataProto
from verl.trainer.ppo.curriculum import Curriculum
from verl.trainer.ppo.estimators import GREEDY_REWARD
from verl.trainer.ppo.group_queue import GroupQueue
from verl.trainer.ppo.metrics import StepState
from verl.utils.reward_manager import OVERLONG, RewardFailure
from verl.utils.reward_score.qa_em import JUDGE, answer_score


class Round(NamedTuple):
    questions: list[Question]  # to start
    seed: int
    groups: int  # to wait for; in asynchronous training, earlier questions' count too


class StepBatch:
    def __init__(
        self, curriculum: Curriculum, config: Config, step_state: StepState, queue: GroupQueue | None = None
    ) -> None:
        self._curriculum, self._step_state, self._queue = curriculum, step_state, queue
        self._filter = config.algorithm.filter_groups
        limit = self._filter.max_num_gen_batches
        self._tries = (limit if limit > 0 else sys.maxsize) if self._filter.enable else 1
        self._round_size = config.data.gen_batch_size if self._filter.enable else None
        self._merges = config.branches and config.algorithm.branching.merge_duplicates
        self._size = 0  # in groups
        self._rounds: list[DataProto] = []

    @property
    def first_round(self) -> list[Episode]:
        """What the policy does on questions that nothing has selected, and so what the metrics describe."""
        return self._rounds[0].episodes

    @property
    def all_rounds(self) -> list[Episode]:
        return [trajectory for each in self._rounds for trajectory in each.episodes]

    def requests(self) -> Iterator[Round]:
        """What to roll out. The caller `add`s the scored rollouts before it asks again."""
        step_state = self._step_state
        with step_state.timing("data"):
            questions = self._queue.admit(step_state) if self._queue else self._curriculum.at_step(step_state.step)
        step_state.metrics["training/epoch"] = (step_state.step - 1) // self._curriculum.per_epoch
        if (share := self._curriculum.share(step_state.step)) < 1:
            step_state.metrics["data/curriculum_share"] = share
        self._size = self._queue.size_at(step_state.step) if self._queue else len(questions)
        spares = []
        if (spare := (self._round_size or 0) - self._size) > 0:
            seed = derive_seed(step_state.seed, "spare")
            spares = self._curriculum.draw(step_state.step, spare, seed, without=[*questions, *self._under_way])
        yield Round(questions + spares, step_state.seed, self._size + len(spares))
        for number in range(1, self._tries):
            wanted = self._size - sum(not self._is_flat(group) for group in self._scored_groups())
            seed = derive_seed(step_state.seed, number)
            rollouts = [*(trajectory.question for trajectory in self.all_rounds), *self._under_way]
            if wanted < 1 or not (
                more := self._curriculum.draw(step_state.step, self._round_size or wanted, seed, without=rollouts)
            ):
                return
            yield Round(more, seed, len(more))

    def add(self, rollouts: DataProto) -> None:
        if (greedy := getattr(rollouts.meta_info.get("turn_settings"), "greedy_sample", None)) is not None:
            _take_greedy_baselines(rollouts, greedy)
        offset = len(grouped(self.all_rounds))
        for trajectory in with_branches(rollouts.episodes):
            trajectory.group += offset
        self._rounds.append(rollouts)

    def for_training(self) -> DataProto:
        groups = self._scored_groups()
        if not groups:
            raise RewardFailure("every group holds an episode that could not be scored: see the warning above.")
        kept = sorted(groups, key=self._is_flat)[: self._size] if self._filter.enable else groups
        self._step_state.metrics["reward/failures"] = sum(bool(each.reward_failure) for each in self.all_rounds)
        if self._tries > 1:
            self._step_state.metrics["data/sampling_rounds"] = len(self._rounds)
        trajectories = with_branches(each for group in kept for each in group)
        return DataProto(without_paraphrases(trajectories) if self._merges else trajectories, self._rounds[0].meta_info)

    @property
    def _under_way(self) -> list[Question]:
        return self._queue.owed if self._queue else []

    def _scored_groups(self) -> list[list[Episode]]:
        return [group for group in grouped(self.all_rounds) if not any(each.reward_failure for each in group)]

    def _is_flat(self, group: list[Episode]) -> bool:
        if self._filter.metric in (None, "seq_reward", "seq_final_reward"):
            return is_flat(group)
        return len({round(_filter_metric(each, str(self._filter.metric)), 9) for each in group}) == 1


def _filter_metric(trajectory: Episode, name: str) -> float:
    if (own := trajectory.reward_metrics.get(f"reward_extra/{name}")) is not None:
        return own
    if name == "acc" and trajectory.question.golden_answers:
        return fmean(answer_score(each, JUDGE) for each in trajectory.exchanges())  # or exact match
    if name in ("acc", "score"):
        return trajectory.reward - trajectory.reward_terms.get(OVERLONG, 0.0)
    raise RewardFailure(f"the reward has no {name}: set algorithm.filter_groups.metric to acc, score or null.")


def _take_greedy_baselines(rollouts: DataProto, greedy_sample: int) -> None:
    """A greedy episode is not trained on. Its group keeps its reward, or shares its failure."""
    greedy = {each.group: each for each in rollouts.trajectories if each.sample == greedy_sample}
    rollouts.trajectories = [each for each in rollouts.trajectories if each.sample != greedy_sample]
    for each in rollouts.trajectories:
        each.reward_metrics = each.reward_metrics | {GREEDY_REWARD: greedy[each.group].reward}
        each.reward_failure = each.reward_failure or greedy[each.group].reward_failure
