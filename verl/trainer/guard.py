"""Watching a run for collapse. The guard only judges and keeps its corrections; the supervisor acts."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from verl.config.trainer_schema import GuardConfig

REWARD = "critic/score/mean"
GRAD_NORM = "actor/grad_norm"
KL = "kl_divergence"
ENTROPY = "actor/entropy"
INVALID = "env/invalid_turn_ratio"
GAP = "actor/sampler_gap"

_MIN_HISTORY, _RECENT, _REWARD_HISTORY, _SMOOTHING = 3, 20, 100, 5  # in steps
_SMALLEST_FALL = 0.05
_KNOWN_RANGE = 8  # steps
_SMALL_CHANGE, _LARGE_RISE = 0.25, 1.0  # of the entropy or the KL, in nats


@dataclass
class _State:
    history: dict[str, list[float]] = field(default_factory=dict)  # of steps that were not bad
    strikes: int = 0  # up for a bad step, down for another
    healthy_streak: int = 0
    alarms: list[str] = field(default_factory=list)
    point: int | None = None  # the checkpoint to roll back to
    candidate: int | None = None  # the next, once the steps after it have proved healthy
    just_rolled_back: bool = False
    rollbacks: int = 0
    lr_scale: float = 1.0
    kl_scale: float = 1.0


@dataclass(frozen=True)
class Verdict:
    evidence: dict[str, str] = field(default_factory=dict)  # for each signal that is off
    new_alarms: tuple[str, ...] = ()
    wants_checkpoint: bool = False
    collapsed: bool = False
    blames_the_data: bool = False


class Guard:
    def __init__(self, config: GuardConfig) -> None:
        self._config, self.state = config, _State()

    @property
    def max_grad_norm(self) -> float:
        """Ten times the usual norm, kept between the two settings unless the run's norms are large by nature."""
        usual, config = self._usual(GRAD_NORM), self._config
        if usual is None:
            return math.inf
        return min(max(config.healthy_grad_norm, 10 * usual), max(config.max_grad_norm, 3 * usual))

    def observe(
        self, step: int, metrics: Mapping[str, float], steps_left: int, reward_is_moving: bool, lag: int = 0
    ) -> Verdict:
        """`reward_is_moving` says that a schedule or a curriculum could explain a fall by itself.

        The episodes may be from the weights of `lag` steps ago.
        """
        state, config = self.state, self._config
        evidence = self._alarms(metrics)
        fall = self._fall(metrics, evidence)
        others = len(evidence.keys() - {REWARD})
        follows_rollback, state.just_rolled_back = state.just_rolled_back, False
        if follows_rollback and fall >= 1:  # weights that were good score as badly
            self.forget()
            state.lr_scale = state.lr_scale / config.lr_factor
            state.kl_scale = state.kl_scale / config.kl_factor
            return Verdict(evidence, blames_the_data=True)
        is_bad = (
            (fall >= 1 and (others > 0 or not reward_is_moving))
            or (fall >= 0.5 and others >= 2)
            or (INVALID in evidence and others >= 2)
            or 1 in (metrics.get("actor/skipped_share"), metrics.get("critic/skipped_share"))
        )
        state.strikes = state.strikes + 1 if is_bad else max(0, state.strikes - 1)
        state.healthy_streak = state.healthy_streak + 1 if fall < 0.5 and not state.strikes else 0
        if not is_bad and len(evidence) == 1 and self._is_harmless(next(iter(evidence)), metrics):
            evidence = {}
        new_alarms = tuple(name for name in evidence if name not in state.alarms)
        state.alarms = list(evidence)
        if not is_bad:
            self._remember(metrics, _SMOOTHING if reward_is_moving else _REWARD_HISTORY)
        wants_checkpoint = config.mode == "act" and self._move_points(step, steps_left, lag)
        return Verdict(evidence, new_alarms, wants_checkpoint, collapsed=state.strikes >= config.patience)

    def correct(self, saved_state: dict[str, Any]) -> None:
        """After a rollback, the restored weights are held to their own past, not to the peak that came later."""
        self.state.history = saved_state["history"]
        self.state.just_rolled_back = True
        self.state.rollbacks += 1
        self.state.lr_scale *= self._config.lr_factor
        self.state.kl_scale *= self._config.kl_factor
        self.state.strikes = 0
        self.state.candidate = None
        self.state.alarms = []

    def forget(self) -> None:
        """The run's own past is no measure any more."""
        self.state.history, self.state.strikes = {}, 0

    def drop_corrections(self) -> None:
        self.state = replace(self.state, rollbacks=0, lr_scale=1.0, kl_scale=1.0, just_rolled_back=False)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = _State(**state)

    def _alarms(self, metrics: Mapping[str, float]) -> dict[str, str]:
        usual = {name: self._usual(name) for name in (GRAD_NORM, KL, ENTROPY, INVALID, GAP)}
        ranges = {
            GRAD_NORM: lambda _: (0, self.max_grad_norm),
            KL: lambda usual: (0, max(self._config.healthy_kl, 3 * usual)),
            ENTROPY: lambda usual: (usual / 4, 3 * usual + 0.1),
            INVALID: lambda usual: (0, usual + 0.25),
            GAP: lambda usual: (0, max(0.05, 3 * usual)),
        }
        evidence = {}
        for name, before in usual.items():
            low, high = ranges[name](before) if before is not None else (-math.inf, math.inf)
            if name in metrics and not (low <= metrics[name] <= high and math.isfinite(metrics[name])):
                evidence[name] = f"{name} is {metrics[name]:.3g}" + (
                    f", and was about {before:.3g}" if before is not None else ""
                )
        if skipped := metrics.get("actor/skipped_updates"):
            evidence.setdefault(GRAD_NORM, f"{skipped:g} updates had a gradient norm over {self.max_grad_norm:.3g}")
        if skipped := metrics.get("critic/skipped_updates"):
            evidence["critic/grad_norm"] = f"{skipped:g} of the critic's gradients were not finite"
        return evidence

    def _is_harmless(self, name: str, metrics: Mapping[str, float]) -> bool:
        """Whether the one signal that is off, in a step that is not bad, is also seen in healthy runs."""
        if name == REWARD:
            return True  # Only a schedule or a curriculum keeps such a step from being bad.
        if name not in (ENTROPY, KL, GAP) or name in self.state.alarms or not math.isfinite(value := metrics[name]):
            return False
        past = self.state.history[name]
        # These may be means over a few rows, so they scatter widely.
        is_scatter = min(past) / 2 <= value <= 2 * max(past)
        if name == GAP:
            return is_scatter
        if (change := value - median(past)) > _LARGE_RISE:
            return False
        return is_scatter or len(past) < _KNOWN_RANGE or abs(change) < _SMALL_CHANGE or self._has_learned()

    def _has_learned(self) -> bool:
        """A policy that finds the answers grows sure of them, and leaves its reference."""
        past = self.state.history.get(REWARD, [])
        return bool(past) and fmean(past[-_MIN_HISTORY:]) > fmean(past[:_MIN_HISTORY]) + _SMALLEST_FALL

    def _fall(self, metrics: Mapping[str, float], evidence: dict[str, str]) -> float:
        """How far the reward is below its best recent level; from 1 on, that counts against the run.

        fall = (best - reward) / max(reward_drop * max(|best|, best - lowest), 4 * noise, 0.05)
        """
        past = self.state.history.get(REWARD, [])
        if len(past) < (_MIN_HISTORY if self.state.just_rolled_back else _SMOOTHING) or REWARD not in metrics:
            return 0.0
        best = max(fmean(past[start : start + _SMOOTHING]) for start in range(max(1, len(past) - _SMOOTHING + 1)))
        # A quiet stretch must not hide how noisy the run is. The best of many means is itself about one noise too high.
        noise = max(math.sqrt(fmean((b - a) ** 2 for a, b in pairwise(part)) / 2) for part in (past, past[-_RECENT:]))
        least = max(self._config.reward_drop * max(abs(best), best - min(past)), 4 * noise, _SMALLEST_FALL)
        if (fall := (best - metrics[REWARD]) / least) >= 1:
            evidence[REWARD] = f"{REWARD} is {metrics[REWARD]:.3g}, and was {best:.3g}"
        return fall

    def _usual(self, name: str) -> float | None:
        past = self.state.history.get(name, [])
        return median(past) if len(past) >= _MIN_HISTORY else None

    def _remember(self, metrics: Mapping[str, float], rewards_kept: int) -> None:
        for name in (REWARD, GRAD_NORM, KL, ENTROPY, INVALID, GAP):
            value = metrics.get(name, math.nan)
            if math.isfinite(value) and (value or name != GRAD_NORM):  # a batch with no advantage has no gradient
                kept = rewards_kept if name == REWARD else _RECENT
                self.state.history[name] = [*self.state.history.get(name, []), value][-kept:]

    def _move_points(self, step: int, steps_left: int, lag: int) -> bool:
        """A step's metrics describe the weights before its update, so only later steps can vouch for a checkpoint."""
        state, patience = self.state, self._config.patience
        if state.strikes:
            state.candidate = None
        elif state.candidate and step - lag - state.candidate >= patience and state.healthy_streak >= 2:
            state.point, state.candidate = state.candidate, None
        if not state.healthy_streak or state.candidate or steps_left <= patience:
            return False
        if state.point is None:
            state.point = step
        elif step - state.point >= self._config.save_freq:
            state.candidate = step
        return step in (state.point, state.candidate)
