"""The learner over several devices: Ray places the workers, and FSDP2 shards the models among them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from verl.config import Budget
from verl.models.sharding import split_among_ranks
from verl.models.token_models import Row
from verl.utils.reward_score.seper_reward import Belief, Probe
from verl.workers.interface import Role, Usage, Workers
from verl.workers.learner import Loss
from verl.workers.ray_ranks import Ranks
from verl.workers.worker_group import WorkerGroup

_SAME_ON_EVERY_RANK = ("grad_norm", "skipped_updates")


class RayWorkerGroup(Workers):
    def __init__(self, ranks: Ranks, budget: Budget, *, critic: bool) -> None:
        self._ranks = ranks
        self._size = len(ranks.workers)
        self.budget = budget
        self.dtype = ranks.dtype
        self.roles = ("actor", "critic") if critic else ("actor",)

    def on_every_rank(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(worker_group, *arguments)` in each worker."""
        return self._ranks.each("call", [(function, *arguments)] * self._size)

    def actor_version(self) -> int:
        return int(self.on_every_rank(WorkerGroup.actor_version)[0])

    def compute_log_prob(self, rows: Sequence[Row]) -> list[Tensor]:
        return self._predict(WorkerGroup.compute_log_prob, rows)

    def compute_ref_log_prob(self, rows: Sequence[Row]) -> list[Tensor]:
        return self._predict(WorkerGroup.compute_ref_log_prob, rows)

    def compute_teacher_scores(self, rows: Sequence[Row], topk: int | None) -> list[Tensor]:
        return self._predict(partial(WorkerGroup.compute_teacher_scores, topk=topk), rows)

    def compute_values(self, rows: Sequence[Row]) -> list[Tensor]:
        return self._predict(WorkerGroup.compute_values, rows)

    def update(
        self, role: Role, rows: Sequence[Row], loss: Loss, lr: float, max_grad_norm: float = math.inf
    ) -> dict[str, float]:
        shares = [[rows[index] for index in share] for share in split_among_ranks(rows, self._size)]
        replies = self._ranks.each(
            "call", [(WorkerGroup.update, role, share, loss, lr, max_grad_norm) for share in shares]
        )
        totals: Counter[str] = Counter()
        for metrics in replies:
            totals.update(metrics)
        return dict(totals) | {name: replies[0][name] for name in _SAME_ON_EVERY_RANK}

    def compute_beliefs(self, probes: Sequence[Probe]) -> list[Belief]:
        """Neighbours share a question, and often a prefix, so they stay together."""
        cuts = [len(probes) * rank // self._size for rank in range(self._size + 1)]
        replies = self._ranks.each(
            "call_off_loop", [(WorkerGroup.compute_beliefs, probes[start:end]) for start, end in pairwise(cuts)]
        )
        return [belief for reply in replies for belief in reply]

    def usage(self) -> Usage:
        each: list[Usage] = self.on_every_rank(WorkerGroup.usage)
        metrics = {
            name: (max if "memory" in name else fmean)([usage.metrics.get(name, 0.0) for usage in each])
            for name in each[0].metrics
        }
        return Usage(
            len(each),
            metrics,
            {role: fmean(usage.ideal_seconds[role] for usage in each) for role in each[0].ideal_seconds},
        )

    def save_pretrained(self, role: Role, folder: Path) -> None:
        self.on_every_rank(WorkerGroup.save_pretrained, role, folder.resolve())

    def save_state(self, folder: Path) -> None:
        self.on_every_rank(WorkerGroup.save_state, folder.resolve())

    def load_state(self, folder: Path, roles: Sequence[Role]) -> None:
        self.on_every_rank(WorkerGroup.load_state, folder.resolve(), roles)

    def close(self) -> None:
        self._ranks.close()

    def _predict(self, method: Callable[..., list[Tensor]], rows: Sequence[Row]) -> list[Tensor]:
        shares = split_among_ranks(rows, self._size)
        replies = self._ranks.each("call", [(method, [rows[index] for index in share]) for share in shares])
        results = {index: row for each in zip(shares, replies, strict=True) for index, row in zip(*each, strict=True)}
        return [results[index] for index in range(len(rows))]
