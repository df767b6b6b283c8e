"""Which questions a step trains on: in epochs, or from easy to hard."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from retrieval.files import short_digest
from verl.config import Config
from verl.engine import derive_seed
from verl.episodes.branch_points import is_flat
from verl.episodes.question import Question
from verl.episodes.trajectory import Episode, grouped
from verl.errors import UserError
from verl.runs.saved_episodes import read_episodes
from verl.utils.reward_score.qa_em import answer_score

_UNMEASURED_PASS_RATE = 0.5
_STEPS_BEFORE_RETURN = 5  # the policy must have changed, or the group would be flat again


class Curriculum:
    """A step's questions depend on the seed, the step and its state alone. An epoch's last batch may be short."""

    def __init__(self, config: Config, questions: Sequence[Question]) -> None:
        self._questions = questions
        self._config = config.data.curriculum
        self._seed = config.trainer.seed
        self._batch_size = config.data.train_batch_size
        self._shuffle = config.data.shuffle_train_dataloader
        self._metric = config.reward_model.answer_metric
        self._measures = self._config.by == "pass_rate"
        self.per_epoch = math.ceil(len(questions) / self._batch_size)
        self._pass_rates: dict[str, float] = {}
        self._keys = [_key(question) for question in questions] if self._measures or config.data.recycle_share else []
        self._recycled_per_step = math.ceil(config.data.recycle_share * self._batch_size)
        self._by_key = dict(zip(self._keys, questions, strict=False))
        self._waiting: dict[str, int] = {}  # questions whose group was flat, each with the step at which it was
        self._offered: list[str] = []  # those of them that have been put into a batch in this step
        self._returning: set[str] = set()  # those whose second try is still under way
        self._difficulties = [self._difficulty(each) for each in questions if self._config.by and not self._measures]
        if self._measures and self._config.pass_rates and questions:
            self.observe([each for batch in read_episodes(Path(self._config.pass_rates)).values() for each in batch])
            if not self._pass_rates.keys() & set(self._keys):
                raise UserError(f"{self._config.pass_rates} has no training question: check data.curriculum.pass_rates")
        self._given_rates = dict(self._pass_rates)

    def share(self, step: int) -> float:
        """The share of the questions that `step` draws from."""
        start = self._config.start_share
        progress = (step - 1) / self._config.steps
        return start + (1 - start) * progress if self._config.by and progress < 1 else 1.0

    def at_step(self, step: int, now: int | None = None) -> list[Question]:
        """Questions that return take the last places, whose own questions come up again in the next epoch.

        A batch that is drawn ahead of its step has those that return `now`.
        """
        scheduled = self._scheduled(step)
        taken = set(map(id, scheduled))
        due = [key for key in self._due(now or step) if key not in self._offered]
        self._offered += due
        returning = [question for key in due if id(question := self._by_key[key]) not in taken]
        return [*scheduled[: self._batch_size - len(returning)], *returning]

    def size_at(self, step: int) -> int:
        """How many questions `at_step` gives, if none returns."""
        earlier = 0 if self.share(step) < 1 else (step - 1) % self.per_epoch * self._batch_size
        return min(self._batch_size, len(self._questions) - earlier)

    def recycle(self, step: int, trajectories: Sequence[Episode], under_way: Sequence[Question] = ()) -> None:
        """A question that was not solved, and whose group taught nothing, gets one more try."""
        due, self._offered = self._offered, []
        for key in due:
            del self._waiting[key]
        returned = self._returning | set(due)
        self._returning = returned & set(map(_key, under_way)) if returned else set()
        for group in grouped(trajectories) if self._recycled_per_step else ():
            key = _key(group[0].question)
            if key not in returned and is_flat(group) and answer_score(group[0], self._metric) < 1:
                self._waiting.setdefault(key, step)

    def _due(self, step: int) -> list[str]:
        due = (key for key, flat_at in self._waiting.items() if step - flat_at >= _STEPS_BEFORE_RETURN)
        return list(islice(due, self._recycled_per_step))

    def _scheduled(self, step: int) -> list[Question]:
        if self.share(step) < 1:
            return self.draw(step, self._batch_size, derive_seed(self._seed, "curriculum", step))
        epoch, batch = divmod(step - 1, self.per_epoch)
        order = list(range(len(self._questions)))
        if self._shuffle:
            random.Random(derive_seed(self._seed, "epoch", epoch)).shuffle(order)
        return [self._questions[index] for index in order[batch * self._batch_size :][: self._batch_size]]

    def draw(self, step: int, count: int, seed: int, without: Sequence[Question] = ()) -> list[Question]:
        """Draw from the step's share, with questions of equal difficulty in a new order each time."""
        randomness, taken = random.Random(seed), set(map(id, without))
        order = randomness.sample(range(len(self._questions)), len(self._questions))
        if self._config.by:
            failure_rates = [1 - self._pass_rates.get(key, _UNMEASURED_PASS_RATE) for key in self._keys]
            order.sort(key=(self._difficulties or failure_rates).__getitem__)
        size = max(round(self.share(step) * len(order)), self._batch_size)
        pool = [question for index in order[:size] if id(question := self._questions[index]) not in taken]
        return randomness.sample(pool, min(count, len(pool)))

    def observe(self, trajectories: Sequence[Episode]) -> None:
        """A new measurement counts as much as all earlier ones, since the policy changes."""
        scores: dict[str, list[float]] = defaultdict(list)
        for trajectory in trajectories if self._measures else ():
            scores[_key(trajectory.question)].extend(
                answer_score(each, self._metric)
                if each.question.golden_answers and not trajectory.handover
                else each.reward
                for each in trajectory.exchanges()
            )
        for key, each in scores.items():
            self._pass_rates[key] = (fmean(each) + self._pass_rates.get(key, fmean(each))) / 2

    def state_dict(self) -> dict[str, Any]:
        return {"pass_rates": self._pass_rates, "waiting": list(self._waiting.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass_rates = self._given_rates | state["pass_rates"]
        self._waiting = {key: step for key, step in state.get("waiting", ()) if key in self._by_key}

    def _difficulty(self, question: Question) -> float:
        value: Any = {"data_source": question.data_source, **question.extra_info}
        for name in str(self._config.by).removeprefix("extra_info.").split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        if str(value) in self._config.order:
            return self._config.order.index(str(value))
        try:
            if math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError):
            pass
        raise UserError(
            f"question {question.id} has {value!r} in {self._config.by}: set data.curriculum.by to pass_rate, "
            "or to a column of numbers, or of the labels in data.curriculum.order"
        )


def _key(question: Question) -> str:
    return short_digest(question.data_source, question.text)
