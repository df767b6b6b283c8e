"""All that surrounds a training step: resuming, the guard's actions, validation, checkpoints, logging and stopping."""

import gc
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import count, takewhile
from statistics import fmean
from typing import NoReturn

from retrieval.rankers.retriever import RetrieverOutage
from verl.config import Config, Trait, has_trait
from verl.config.loader import flat_settings
from verl.console import progress_bar, say
from verl.engine import derive_seed
from verl.episodes.trajectory import Episode
from verl.errors import UserError
from verl.frozen.model import ServerFailure
from verl.plugins.failure_rate import ToolFailure
from verl.runs import checkpoints
from verl.runs.resuming import RETRIEVER, changed_inputs, changed_settings
from verl.runs.run_folder import RunFolder, read_log
from verl.runs.saved_episodes import METRICS
from verl.runs.tracking import Tracker, storable
from verl.trainer.checkpointer import Checkpointer, Stateful
from verl.trainer.guard import Guard, Verdict
from verl.trainer.parts import TrainerParts
from verl.trainer.ppo.metrics import Metrics, StepState
from verl.trainer.ppo.schedule import Schedule
from verl.trainer.signals import StopRequested, StopSignals
from verl.trainer.validation import OverflowWarner
from verl.utils.reward_manager import RewardFailure, RewardManager

_HALTS = (RetrieverOutage, RewardFailure, ServerFailure, ToolFailure, StopRequested)
_ROLLED_BACK = ("kl", "curriculum")
_RATE = "actor_rollout_ref.actor.optim.lr"
_STEPS_BETWEEN_TABLES = 25


class Collapse(UserError):
    exit_status = 1


class Supervisor:
    def __init__(
        self,
        config: Config,
        parts: TrainerParts,
        folder: RunFolder,
        schedule: Schedule,
        rewards: RewardManager,
        stateful: Mapping[str, Stateful],
        on_rollback: Callable[[], None] | None = None,
    ) -> None:
        self._on_rollback = on_rollback
        self._config = config
        self._folder = folder
        self._schedule = schedule
        self._budget = parts.workers.budget
        self._rewards = rewards
        self._guard = Guard(config.guard)
        self._validator = parts.validator
        self._signals = StopSignals()
        self._total = schedule.total_steps
        self._seconds_left = 60 * (config.trainer.total_training_minutes or math.inf)
        self._recent_seconds = deque[float](maxlen=20)
        own: dict[str, Stateful] = {"schedule": schedule, "guard": self._guard, "validation": parts.validator}
        self._checkpointer = Checkpointer(config, folder, parts, {**stateful, **own})
        self._warn_of_overflow = OverflowWarner(config)
        self._reward_moves_until = _last_scheduled_step(config)

    @contextmanager
    def running(self) -> Iterator[Iterator[StepState]]:
        """Resume and validate as configured, then give the steps that are left."""
        trainer, done = self._config.trainer, self._folder.start.step
        say(self._budget.describe())
        self._resume()
        self._tracker = Tracker(self._folder, self._config)
        with closing(self._tracker):
            if trainer.val_only or (
                self._validator.questions and (trainer.val_before_train or self._validator.was_interrupted)
            ):
                self._validate_at_start(done)
            with self._signals.listening(), _rare_full_collections():
                yield iter(()) if trainer.val_only else self._steps(done)
        self._folder.finish()

    @contextmanager
    def sampling(self, step_state: StepState) -> Iterator[None]:
        """Nothing has changed yet, so a stop saves the step before."""
        try:
            with self._signals.interruptible():
                yield
        except _HALTS as cause:
            if (done := step_state.step - 1) > self._folder.start.step and done != self._folder.latest_step:
                self._checkpointer.save(done, asked_for=True)
                self._commit(done)
            elif done and done == self._folder.latest_step:
                checkpoints.keep(self._folder.checkpoint(done))
            self._stop(cause, done)

    def end_step(self, step_state: StepState, trajectories: Sequence[Episode]) -> None:
        """The checkpoint is marked last, so that a resume never misses a line of metrics."""
        trainer, step = self._config.trainer, step_state.step
        self._schedule.steps_done = step
        if time.perf_counter() - step_state.started >= self._seconds_left:
            self._total = step
        self._keep("train", step, trajectories, shown=step % _STEPS_BETWEEN_TABLES == 1)
        needed, halt = self._apply_guard(step_state)
        if self._validator.questions and self._is_due(step, trainer.test_freq) and not halt:
            try:
                with self._signals.interruptible(), step_state.timing("testing"):
                    scores = self._validate(step)
                step_state.metrics |= scores
                needed |= trainer.keep_best and self._validator.is_best(step, scores)
            except _HALTS as cause:
                halt, self._validator.was_interrupted = cause, True
        halt = halt or (StopRequested() if self._signals.received else None)
        # Collapsed weights must not take the place of a good checkpoint.
        asked_for = not isinstance(halt, Collapse) and (halt is not None or self._is_due(step, trainer.save_freq))
        needed |= halt is not None
        if asked_for or needed:
            with step_state.timing("save_checkpoint"):
                self._checkpointer.save(step, asked_for, storable(step_state.final_metrics(time.perf_counter())))
        metrics = step_state.final_metrics(time.perf_counter())
        self._seconds_left -= metrics["timing_s/step"]
        self._recent_seconds.append(metrics["timing_s/step"])
        seconds_left = min(self._seconds_left, (self._total - step) * fmean(self._recent_seconds))
        self._tracker.log(step, metrics, seconds_left=max(seconds_left, 0))
        if asked_for or needed:
            self._commit(step)
        if halt:
            self._stop(halt, step)

    def _validate_at_start(self, done: int) -> None:
        scores = self._validate(done)
        is_only_line = not done or self._config.trainer.val_only
        self._tracker.log(done, scores, stored=is_only_line)
        if done:
            score = scores.get("val/test_score", scores.get("val/reward", math.nan))
            self._folder.log_event(done, "validation", f"step {done} scores {score:.3f}", metrics=scores)
        if self._validator.was_interrupted and self._folder.latest_step:
            self._folder.amend_metrics(done, scores)
            if self._config.trainer.keep_best and self._validator.is_best(done, scores):
                self._commit(done)
        self._validator.was_interrupted = False

    def _steps(self, done: int) -> Iterator[StepState]:
        # Under a time limit, nobody knows how many steps there will be.
        total = self._total if math.isinf(self._seconds_left) else None
        with progress_bar("Training", total, "step", min(done, self._total)) as bar:
            for step in takewhile(lambda step: step <= self._total, count(done + 1)):
                state, acts = self._guard.state, self._config.guard.mode == "act"
                seed = derive_seed(self._config.trainer.seed, step)
                step_state = StepState(step, seed, state.lr_scale, state.kl_scale)
                if acts:
                    step_state.max_grad_norm = self._guard.max_grad_norm
                yield step_state
                bar.update()

    def _resume(self) -> None:
        folder = self._folder
        trainer = self._config.trainer
        start = self._folder.start
        for note in start.notes:
            say(note)
        if not trainer.val_only and self._total < (trainer.total_training_steps or 0):
            say(f"trainer.total_epochs={trainer.total_epochs} ends the run at step {self._total}")
        if start.checkpoint is None:
            return folder.begin()
        self._checkpointer.restore(start.checkpoint)
        changed = changed_settings(self._config, start.checkpoint)
        state = self._guard.state
        changed = changed_inputs(self._config, start.checkpoint, folder.inputs) | changed
        folder.begin()
        self._seconds_left -= sum(row.get("timing_s/step", 0) for row in read_log(folder.path / METRICS))
        self._total = self._total if self._seconds_left > 0 else start.step
        left = f"{max(self._total - start.step, 0)} steps"
        if 0 < self._seconds_left < math.inf:
            left += f" or {self._seconds_left / 60:.1f} minutes"
        lines = [f"resuming from {start.checkpoint}, with {left} left"]
        lines += [f"  {key}: {before!r} -> {now!r}" for key, (before, now) in changed.items()]
        if _RATE in changed or self._config.guard.mode != "act":
            if state.rollbacks:
                lines.append("  the guard's corrections are dropped")
            self._guard.drop_corrections()
        elif state.rollbacks:
            lines.append(f"  the guard's corrections hold: rates x {state.lr_scale:.3g}, KL x {state.kl_scale:.3g}")
        folder.log_event(start.step, "resume", "\n".join(lines), changed=changed)
        self._carry_over(changed)

    def _carry_over(self, changed: Collection[str]) -> None:
        """What the run knew of its checkpoints still holds, unless they are gone or its measures have changed."""
        folder = self._folder
        state = self._guard.state
        validation = self._validator
        if state.point and not self._if_intact(state.point):
            state.point = None if state.strikes else folder.latest_step or None
        state.candidate = self._if_intact(state.candidate)
        validation.best_step = self._if_intact(validation.best_step)
        chosen: list[int | None] = [folder.latest_step] if self._config.trainer.resume_mode == "resume_path" else []
        if RETRIEVER in changed or any(has_trait(key, Trait.MOVES_METRICS) for key in changed):
            chosen.append(state.point if state.strikes else None)
            self._guard.forget()
        if any(has_trait(key, Trait.CHANGES_VALIDATION) for key in changed):
            chosen.append(validation.best_step)
            validation.best_step = None
        for step in filter(None, chosen):
            checkpoints.keep(folder.checkpoint(step))
        if folder.latest_step:
            self._commit(folder.latest_step)

    def _apply_guard(self, step_state: StepState) -> tuple[bool, BaseException | None]:
        """Whether this step needs a checkpoint, and why the run must stop, if so."""
        guard = self._guard
        step = step_state.step
        mode = self._config.guard.mode
        if mode == "disable":
            return False, None
        is_moving = step <= self._reward_moves_until
        verdict = guard.observe(step, step_state.metrics, self._total - step, is_moving, step_state.lag)
        if verdict.blames_the_data:
            action = (
                "the restored weights score as low, so the data or the retriever has changed; the correction is undone"
            )
            self._report(step, "baseline", action, verdict)
        elif skipped := sum(step_state.metrics.get(f"{role}/skipped_updates", 0) for role in ("actor", "critic")):
            self._report(step, "skip", f"{skipped:g} updates are skipped", verdict)
        elif verdict.new_alarms and not verdict.collapsed:
            self._report(step, "alarm", "warning", verdict)
        step_state.metrics |= {"guard/alarms": len(verdict.evidence), "guard/strikes": guard.state.strikes}
        rolls_back = verdict.collapsed and mode == "act" and self._if_intact(guard.state.point)
        halt = None
        if rolls_back:
            halt = self._roll_back(step, verdict)
        elif verdict.collapsed and mode == "act":
            self._report(step, "stop", "the run has collapsed", verdict)
            halt = Collapse(
                "The run has collapsed, before it had a healthy checkpoint in this folder: see docs/troubleshooting.md."
            )
        elif guard.state.strikes == self._config.guard.patience and verdict.evidence:
            self._report(step, "collapse", "warning: the run has collapsed, and guard.mode is warn", verdict)
        step_state.metrics["guard/rollbacks"] = guard.state.rollbacks
        return verdict.wants_checkpoint or bool(rolls_back), halt

    def _roll_back(self, step: int, verdict: Verdict) -> Collapse | None:
        """The step count is not rewound, so the log keeps the collapse, and its batches are not repeated."""
        guard, point = self._guard, self._guard.state.point or 0
        self._checkpointer.restore(self._folder.checkpoint(point), only=_ROLLED_BACK)
        if self._on_rollback:
            self._on_rollback()
        guard.correct(checkpoints.read_manifest(self._folder.checkpoint(point))["parts"]["guard"])
        corrections = f"learning rates x {guard.state.lr_scale:.3g}"
        corrections += f" and the KL weight x {guard.state.kl_scale:.3g}" if self._config.uses_reference else ""
        self._report(step, "rollback", f"rolled back to the weights of step {point}, with {corrections}", verdict)
        if guard.state.rollbacks <= self._config.guard.max_rollbacks:
            return None
        return Collapse(
            f"The run has collapsed {guard.state.rollbacks} times, more than guard.max_rollbacks "
            f"({'; '.join(verdict.evidence.values())}): see docs/troubleshooting.md. "
            f"It has the weights of step {point} again."
        )

    def _report(self, step: int, kind: str, action: str, verdict: Verdict) -> None:
        message = f"guard, step {step}: {action}: {'; '.join(verdict.evidence.values())}"
        self._folder.log_event(step, kind, message, evidence=verdict.evidence)

    def _validate(self, step: int) -> Metrics:
        scores, trajectories = self._validator.run(step, self._rewards)
        self._keep("val", step, trajectories, shown=True)
        return scores

    def _keep(self, split: str, step: int, trajectories: Sequence[Episode], shown: bool) -> None:
        self._warn_of_overflow(trajectories)
        self._folder.save_trajectories(split, step, trajectories)
        if shown:
            self._tracker.show(step, split, trajectories)

    def _commit(self, step: int) -> None:
        self._folder.mark_latest(step)
        self._folder.prune(
            self._validator.best_step,
            [each for each in (self._guard.state.point, self._guard.state.candidate) if each],
        )

    def _stop(self, cause: BaseException, done: int) -> NoReturn:
        saved = (
            f"Step {done} is saved in {self._folder.path}" if self._folder.latest_step else "Nothing was trained yet"
        )
        if isinstance(cause, UserError):
            raise type(cause)(f"{cause} {saved}; run the same command to resume.") from None
        say(f"{saved}; run the same command to resume.")
        raise SystemExit(128 + (self._signals.received or 0)) from None

    def _if_intact(self, step: int | None) -> int | None:
        return step if step and not checkpoints.damage_of(self._folder.checkpoint(step)) else None

    def _is_due(self, step: int, frequency: int) -> bool:
        return step == self._total or (frequency > 0 and step % frequency == 0)


def _last_scheduled_step(config: Config) -> int:
    """Up to this step, a weight's schedule or the curriculum changes what a reward means."""
    weights = [value for key, value in flat_settings(config).items() if key.startswith("reward_model.")]
    ends: list[int] = [weight[-1][0] for weight in weights if isinstance(weight, list)]
    return max([0, *ends, config.data.curriculum.steps if config.data.curriculum.by else 0])


@contextmanager
def _rare_full_collections() -> Iterator[None]:
    """Each one walks all of torch's objects and every id of the batch, and a large step would set off several."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 20 * old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
