"""Asynchronous training: more groups are under way than a step needs, and it trains on the first to finish.

A run trains on the questions that sync would, as often and as many a step. Only their order differs.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from verl.config import Config
from verl.episodes.question import Question
from verl.episodes.trajectory import Episode, Sampled, with_branches
from verl.protocol import DataProto
from verl.trainer.parts import TrainerParts
from verl.trainer.ppo.curriculum import Curriculum
from verl.trainer.ppo.metrics import StepState
from verl.workers.rollout.background import BackgroundEpisodes
from verl.workers.rollout.single_turn import RunEpisode


@dataclass(eq=False)
class _Group:
    episodes: list[Episode]
    work: Future[None]
    first_step: int
    last_step: int  # at which it may be trained on

    @property
    def question(self) -> Question:
        return self.episodes[0].question


class GroupQueue:
    def __init__(self, config: Config, parts: TrainerParts, curriculum: Curriculum, total_steps: int) -> None:
        mode = config.trainer.v1
        threshold = mode.sampler.max_off_policy_threshold
        self._most_lag = total_steps if threshold is None else threshold
        self._drops = mode.sampler.max_off_policy_strategy == "drop"
        self._most_groups = round((1 + mode.batches_ahead) * parts.workers.budget.questions_per_step)
        self._samples_during_updates = mode.has_separate_samplers and self._most_lag > 0
        self._actor_rollout, self._curriculum, self._total_steps = parts.actor_rollout, curriculum, total_steps
        timeout = config.actor_rollout_ref.rollout.timeout
        self._episodes = BackgroundEpisodes(parts.actor_rollout, parts.manager.loop, timeout, self._most_lag > 0)
        self._questions = parts.train_questions
        self._places = {id(question): place for place, question in enumerate(self._questions)}
        self._groups: list[_Group] = []  # oldest first
        self._unstarted: list[Question] = []
        self._batches_drawn: int | None = None  # None: as many as the steps so far
        self._sizes: dict[int, int] = {}  # of the batches that it has drawn
        self._dropped_once: set[int] = set()  # places of questions, which are waited for the next time
        self._state = self._present_state()

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._episodes.close()

    @property
    def owed(self) -> list[Question]:
        """The questions that have been drawn, and not yet taken for a step."""
        return [*(group.question for group in self._groups), *self._unstarted]

    def size_at(self, step: int) -> int:
        return self._sizes.get(step) or self._curriculum.size_at(step)

    def admit(self, step_state: StepState) -> list[Question]:
        """The questions to start in this step: no more than the steps within the staleness limit can train on."""
        self._step_state, step = step_state, step_state.step
        self._busy_before = self._episodes.relay.busy_seconds
        self._batches_drawn = step - 1 if self._batches_drawn is None else self._batches_drawn
        while True:
            count = self._room(step, step + self._most_lag, self._most_groups) - len(self._groups)
            if count <= len(self._unstarted):
                break
            self._batches_drawn += 1
            batch = self._curriculum.at_step(self._batches_drawn, now=step)
            self._sizes[self._batches_drawn] = len(batch)
            self._unstarted += batch
        admitted = self._unstarted[: max(count, 0)]
        del self._unstarted[: len(admitted)]
        return admitted

    def exchange(self, count: int, prompts: DataProto, run_episode: RunEpisode) -> DataProto:
        """Start the prompts' groups, and return `count` finished ones."""
        step = self._step_state.step
        last_step = min(step + self._most_lag, self._total_steps)
        try:
            started = zip(prompts.groups(), self._episodes.start(prompts, run_episode), strict=True)
            self._groups += [_Group(episodes, work, step, last_step) for episodes, work in started]
            taken = self._wait_for(count)
        except BaseException:
            self._episodes.close()  # A checkpoint may follow, which needs the devices.
            raise
        self._groups = [group for group in self._groups if group not in taken]
        self._dropped_once -= {self._places[id(group.question)] for group in taken}
        self._step_state.lag = max(self._step_state.lag, step - taken[0].first_step)
        trajectories = list[Sampled]()
        for number, group in enumerate(taken):
            trajectories += group.episodes
            for each in with_branches(group.episodes):
                each.group = number
        return DataProto(trajectories, prompts.meta_info | {"version": self._actor_rollout.workers.actor_version()})

    def end_step(self, data: DataProto) -> None:
        """Only now are the step's questions done with, so a checkpoint from before still owes them."""
        step_state = self._step_state
        overdue = [group for group in self._groups if group.last_step <= step_state.step]
        self._dropped_once |= {self._places[id(group.question)] for group in overdue}
        self._start_again(overdue)
        self._state = self._present_state()
        staleness = [data.meta_info["version"] - version for each in data.trajectories for version in each.versions]
        seconds = time.perf_counter() - step_state.started
        step_state.metrics |= {
            "async/staleness_mean": fmean(staleness),
            "async/staleness_max": max(staleness),
            "async/dropped_groups": len(overdue),
            "async/learner_idle_share": step_state.metrics["timing_s/gen"] / seconds,
            "async/sampler_idle_share": 1 - (self._episodes.relay.busy_seconds - self._busy_before) / seconds,
        }

    def empty(self) -> None:
        """Nothing that was sampled so far is trained on, and its questions are asked again."""
        self._episodes.pause()  # or they would begin under the weights that the sampler still has
        self._start_again(self._groups)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Groups that were under way start again. A question that the data no longer has at its place is left out."""
        questions = self._questions
        self._batches_drawn = state["batches_drawn"]
        self._unstarted = [
            questions[at] for at, name in state["owed"] if at < len(questions) and questions[at].id == name
        ]
        self._state = self._present_state()

    def _present_state(self) -> dict[str, Any]:
        owed = [[self._places[id(each)], each.id] for each in self.owed]
        return {"batches_drawn": self._batches_drawn, "owed": owed}

    def _wait_for(self, count: int) -> list[_Group]:
        if self._samples_during_updates:
            self._actor_rollout.send_weights()
            self._episodes.resume()
        while True:
            running = {group.work for group in self._groups if not group.work.done()}
            finished = [group for group in self._groups if group.work not in running]
            for group in finished:
                group.work.result()  # raises what an episode raised
            if len(taken := finished[:count]) == count and (not running or self._leaves_time_for_the_rest(taken)):
                break
            self._episodes.resume()
            self._episodes.wait(running)
        if not self._samples_during_updates:
            self._episodes.pause()
        return taken

    def _leaves_time_for_the_rest(self, taken: Sequence[_Group]) -> bool:
        """Whether later steps can train on all the others in time, less those that may be dropped now."""
        step, chosen = self._step_state.step, set(taken)
        rest = [group.last_step for group in self._groups if group not in chosen and not self._may_drop(group)]
        due_by = {last_step: count for count, last_step in enumerate(rest, start=1)}
        return all(self._room(step + 1, last_step, count) == count for last_step, count in due_by.items())

    def _may_drop(self, group: _Group) -> bool:
        is_first_try = self._places[id(group.question)] not in self._dropped_once
        return self._drops and is_first_try and group.last_step == self._step_state.step < self._total_steps

    def _room(self, first_step: int, last_step: int, most: int) -> int:
        """How many groups these steps train on, counted up to `most`."""
        room = 0
        for step in range(first_step, min(last_step, self._total_steps) + 1):
            if (room := room + self.size_at(step)) >= most:
                return most
        return room

    def _start_again(self, groups: Sequence[_Group]) -> None:
        for group in groups:
            group.work.cancel()
        self._unstarted[:0] = [group.question for group in groups]
        self._groups = [group for group in self._groups if group not in groups]
