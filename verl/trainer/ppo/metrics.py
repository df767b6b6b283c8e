"""What a step reports, under Search-R1's names."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import torch

from verl.config import Budget
from verl.protocol import DataProto
from verl.trajectory import StopReason, Trajectory

Metrics = dict[str, float]

_TIMED_PER_TOKEN = ("gen", "ref", "values", "adv", "update_critic", "update_actor")


@dataclass
class StepRecord:
    step: int
    seed: int
    metrics: Metrics = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.metrics[f"timing_s/{phase}"] = time.perf_counter() - start

    def finish(self, data: DataProto, budget: Budget) -> None:
        self.metrics |= _episode_metrics(data.trajectories, budget) | _learning_metrics(data)
        tokens = sum(len(trajectory.ids) for trajectory in data.trajectories)
        response_tokens = sum(trajectory.response_length for trajectory in data.trajectories)
        for phase in _TIMED_PER_TOKEN:
            if (seconds := self.metrics.get(f"timing_s/{phase}")) is not None:
                count = response_tokens if phase == "gen" else tokens
                self.metrics[f"timing_per_token_ms/{phase}"] = 1000 * seconds / count


def _episode_metrics(trajectories: Sequence[Trajectory], budget: Budget) -> Metrics:
    valid = [sum(turn.valid for turn in trajectory.turns) for trajectory in trajectories]
    turns = [len(trajectory.turns) for trajectory in trajectories]
    calls = [call for trajectory in trajectories for call in trajectory.executed_calls]
    responses = [trajectory.response_length for trajectory in trajectories]
    prompts = [trajectory.prompt_length for trajectory in trajectories]
    policy_tokens = sum(len(trajectory.log_probs) for trajectory in trajectories)
    return {
        **_spread("env/number_of_actions", turns),
        "env/finish_ratio": fmean(trajectory.stop_reason is StopReason.ANSWER for trajectory in trajectories),
        "env/number_of_valid_action": fmean(valid),
        "env/ratio_of_valid_action": fmean(good / count for good, count in zip(valid, turns, strict=True)),
        "env/number_of_valid_search": len(calls) / len(trajectories),
        "env/truncated_observations": sum(call.truncated for call in calls),
        "env/invented_observations": sum(turn.invented_observation for each in trajectories for turn in each.turns),
        "state_tokens/total": policy_tokens,
        "state_tokens/coverage": policy_tokens / sum(responses),
        **_spread("response_length", responses),
        "response_length/clip_ratio": fmean(each.stop_reason is StopReason.CONTEXT_FULL for each in trajectories),
        **_spread("prompt_length", prompts),
        "prompt_length/clip_ratio": fmean(length == budget.prompt.tokens for length in prompts),
    }


def _learning_metrics(data: DataProto) -> Metrics:
    per_token = data.per_token
    pairs = zip(data.trajectories, per_token["advantages"], strict=True)
    groups_with_signal = {trajectory.group for trajectory, advantages in pairs if advantages.any()}
    metrics = {
        **_spread("critic/score", [trajectory.reward for trajectory in data.trajectories]),
        **_spread("critic/rewards", [float(row.sum()) for row in per_token["token_level_rewards"]]),
        "critic/groups_with_advantage": len(groups_with_signal) / len(data.groups()),
    }
    flat = {name: torch.cat(per_token[name]) for name in ("advantages", "returns", "values") if name in per_token}
    for name, values in flat.items():
        metrics |= _spread(f"critic/{name}", values.tolist())
    if "values" in flat:
        unexplained = (flat["returns"] - flat["values"]).var(correction=0) / (flat["returns"].var(correction=0) + 1e-5)
        metrics["critic/vf_explained_var"] = 1 - float(unexplained)
    return metrics


def _spread(name: str, values: Sequence[float]) -> Metrics:
    return {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)}
