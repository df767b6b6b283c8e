"""What a step reports, under Search-R1's names and verl's."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean, pstdev

import numpy as np
import torch

from verl.config import Budget
from verl.episodes.branch_points import branch_points, has_signal
from verl.episodes.trajectory import (
    FAULTS,
    Branch,
    Episode,
    StopReason,
    exchanges_of,
    grouped,
    with_branches,
)
from verl.models.sharding import split_among_ranks
from verl.protocol import DataProto
from verl.trainer.ppo.distillation import DISTILLED
from verl.trainer.ppo.mini_batches import rows_of
from verl.utils.reward_score.qa_em import shows_answer
from verl.workers.interface import Usage

Metrics = dict[str, float]

_TIMED_PER_TOKEN = ("gen", "ref", "values", "adv", "update_critic", "update_actor")
_VERL_NAMES = {
    "actor/entropy": "actor/entropy_loss",
    "actor/reward_kl_penalty": "critic/kl",
    "actor/reward_kl_penalty_coeff": "critic/kl_coeff",
    **{f"perf/mfu/{role}": f"mfu/{role}" for role in ("actor", "critic")},
}


@dataclass
class StepState:
    """A step, with the guard's corrections for it and its metrics."""

    step: int
    seed: int
    lr_scale: float = 1.0
    kl_scale: float = 1.0
    max_grad_norm: float = math.inf
    lag: int = 0  # steps since its oldest group began
    metrics: Metrics = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)
    _counts: Metrics = field(default_factory=dict)  # those that are reported by the second

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.metrics[f"timing_s/{phase}"] = self.metrics.get(f"timing_s/{phase}", 0.0) + time.perf_counter() - start

    def describe(self, rollouts: Sequence[Episode], data: DataProto, budget: Budget, usage: Usage) -> None:
        """`rollouts` are the step's own questions' episodes, and `data` is what was trained on."""
        metrics = self.metrics
        metrics |= _episode_metrics(rollouts, budget) | _reward_metrics(rollouts) | _learning_metrics(data)
        metrics |= _exploration_metrics(rollouts) | _balance_metrics(data, usage.devices) | usage.metrics
        response_tokens = sum(
            len(each.log_probs) if isinstance(each, Branch) else each.response_length for each in data.trajectories
        )
        tokens = response_tokens + sum(segment.prompt_length for each in data.episodes for segment in each.segments)
        for phase in _TIMED_PER_TOKEN:
            if (seconds := metrics.get(f"timing_s/{phase}")) is not None:
                metrics[f"timing_per_token_ms/{phase}"] = (
                    1000 * seconds / (response_tokens if phase == "gen" else tokens)
                )
        metrics |= {
            f"mfu/{role}": ideal / metrics[f"timing_s/update_{role}"] for role, ideal in usage.ideal_seconds.items()
        }
        metrics |= {name: metrics[ours] for name, ours in _VERL_NAMES.items() if ours in metrics}
        metrics |= {"training/global_step": self.step, "perf/total_num_tokens": tokens}
        self._counts = {"perf/throughput": tokens / usage.devices, "perf/samples_per_second": len(data.episodes)}

    def final_metrics(self, now: float) -> Metrics:
        seconds = now - self.started
        rates = {name: count / seconds for name, count in self._counts.items()}
        return self.metrics | rates | {"perf/time_per_step": seconds, "timing_s/step": seconds}


def _episode_metrics(trajectories: Sequence[Episode], budget: Budget) -> Metrics:
    valid = [sum(turn.valid for turn in trajectory.actions) for trajectory in trajectories]
    turns = [len(trajectory.actions) for trajectory in trajectories]
    calls = [call for trajectory in trajectories for call in trajectory.executed_calls]
    written = [call for trajectory in trajectories for turn in trajectory.turns for call in turn.calls]
    responses = [trajectory.response_length for trajectory in trajectories]
    prompts = [trajectory.prompt_length for trajectory in trajectories]
    policy_tokens = sum(len(trajectory.log_probs) for trajectory in trajectories)
    stops = {reason: fmean(each.stop_reason is reason for each in trajectories) for reason in StopReason}
    return {
        **_spread("env/number_of_actions", turns),
        "env/finish_ratio": stops[StopReason.ANSWER],
        "env/number_of_valid_action": fmean(valid),
        "env/ratio_of_valid_action": fmean(good / count for good, count in zip(valid, turns, strict=True)),
        "env/invalid_turn_ratio": 1 - sum(valid) / sum(turns),
        "env/number_of_valid_search": fmean(len(each.searches) for each in trajectories),
        "env/tool_call_rate": fmean(bool(each.executed_calls) for each in trajectories),
        **_means(("env/fallback_ratio", each.handover.fell_back) for each in trajectories if each.handover),
        "env/tool_errors": sum(bool(call.error) and not call.malformed for call in calls),
        **({"env/json_compliance": fmean(not call.malformed for call in written)} if written else {}),
        **_means((f"tools/{call.tool}/{name}", value) for call in calls for name, value in call.metrics.items()),
        "env/truncated_observations": sum(call.truncated for call in calls),
        "env/invented_observations": sum(turn.invented_observation for each in trajectories for turn in each.turns),
        **{f"env/stop_reason/{reason}": share for reason, share in stops.items() if reason not in FAULTS},
        **(_spread("env/segments", [len(each.segments) for each in trajectories]) if budget.reserve else {}),
        **_spread("num_turns", [2 * count for count in turns]),  # verl counts both sides' turns
        **_spread("tool_call_counts", [len(each.executed_calls) for each in trajectories]),
        "state_tokens/total": policy_tokens,
        "state_tokens/coverage": policy_tokens / sum(responses),
        **_spread("response_length", responses),
        "response_length/clip_ratio": stops[StopReason.CONTEXT_FULL],
        **_spread("prompt_length", prompts),
        "prompt_length/clip_ratio": fmean(length == budget.prompt.tokens for length in prompts),
    }


def _reward_metrics(trajectories: Sequence[Episode]) -> Metrics:
    if not (scored := [each for each in trajectories if not each.reward_failure]):
        return {}
    rewards = [each.reward for each in scored]
    recall = [shown for each in exchanges_of(scored) if (shown := shows_answer(each)) is not None]
    terms = dict.fromkeys(name for each in scored for name in each.reward_terms)
    return {
        **_spread("critic/score", rewards),
        **_means(("env/evidence_recall", shown) for shown in recall),
        "critic/score/std": pstdev(rewards),
        "critic/score/group_std": fmean(pstdev(each.reward for each in group) for group in grouped(scored)),
        **{f"reward/{name}": fmean(each.reward_terms.get(name, 0.0) for each in scored) for name in terms},
        **_means(item for each in scored for item in each.reward_metrics.items()),
    }


def _exploration_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Count queries and results at each state that searched. Different queries often fetch the same passages."""
    states = branch_points(with_branches(episodes))
    metrics: list[tuple[str, float]] = []
    for siblings in states:
        if searches := [call for candidate in siblings for call in candidate.turn.calls if call.is_search]:
            counts = {
                "distinct_queries": len({call.argument for call in searches}),
                "distinct_results": len({tuple(hit.contents for hit in call.passages) for call in searches}),
            }
            for suffix in ("", f"/turn_{siblings[0].number + 1}"):
                metrics += [(f"exploration/{name}{suffix}", count) for name, count in counts.items()]
    if any(episode.branches for episode in episodes):
        metrics += [("exploration/states_with_signal", has_signal(siblings)) for siblings in states]
        metrics += [("exploration/branches", len(episode.branches)) for episode in episodes]
    return _means(metrics)


def _balance_metrics(data: DataProto, devices: int) -> Metrics:
    """Tokens on each device: if rows were dealt in order, and as they are."""
    lengths = np.array([len(segment.ids) for each in data.trajectories for segment in each.own_segments])
    in_order = [int(share.sum()) for share in np.array_split(lengths, devices)]
    shares = split_among_ranks(rows_of(data), devices) if devices > 1 else [list(range(len(lengths)))]
    balanced = [int(lengths[share].sum()) for share in shares]
    return _spread("global_seqlen", in_order) | {
        "global_seqlen/minmax_diff": max(in_order) - min(in_order),
        "global_seqlen/balanced_min": min(balanced),
        "global_seqlen/balanced_max": max(balanced),
    }


def _learning_metrics(data: DataProto) -> Metrics:
    per_token = data.per_token
    pairs = zip(data.trajectories, per_token["advantages"], strict=True)
    groups_with_signal = {trajectory.group for trajectory, advantages in pairs if advantages.any()}
    taught = zip(data.trajectories, per_token.get(DISTILLED, ()), strict=False)
    groups_with_signal |= {trajectory.group for trajectory, is_distilled in taught if is_distilled.any()}
    rewards = zip(data.trajectories, per_token["token_level_rewards"], strict=True)
    metrics = {
        **_spread("critic/rewards", [float(row.sum()) for each, row in rewards if isinstance(each, Episode)]),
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


def _means(metrics: Iterable[tuple[str, float]]) -> Metrics:
    by_name: dict[str, list[float]] = defaultdict(list)
    for name, value in metrics:
        by_name[name].append(value)
    return {name: fmean(values) for name, values in by_name.items()}
