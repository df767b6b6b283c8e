"""What the driver asks of the learner, whether its models are in this process or spread over a cluster."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from verl.config import Budget
from verl.models.token_models import Row
from verl.utils.reward_score.seper_reward import Belief, Probe
from verl.workers.learner import Loss

Role = Literal["actor", "critic"]


@dataclass(frozen=True)
class Usage:
    """How the devices were used, since the last time that this was asked for."""

    devices: int
    metrics: dict[str, float]
    ideal_seconds: dict[Role, float]  # that each model's updates would take at the device's own matmul rate


class Workers(ABC):
    budget: Budget
    dtype: torch.dtype
    roles: tuple[Role, ...]

    @abstractmethod
    def actor_version(self) -> int:
        """The optimizer steps that the actor's weights have taken."""

    @abstractmethod
    def compute_log_prob(self, rows: Sequence[Row]) -> list[Tensor]: ...

    @abstractmethod
    def compute_ref_log_prob(self, rows: Sequence[Row]) -> list[Tensor]: ...

    @abstractmethod
    def compute_teacher_scores(self, rows: Sequence[Row], topk: int | None) -> list[Tensor]:
        """As `Teacher.score` gives them."""

    @abstractmethod
    def compute_values(self, rows: Sequence[Row]) -> list[Tensor]: ...

    @abstractmethod
    def update(
        self, role: Role, rows: Sequence[Row], loss: Loss, lr: float, max_grad_norm: float = math.inf
    ) -> dict[str, float]:
        """One optimizer step, if the norm allows. Returns the loss's metrics, `grad_norm` and `skipped_updates`."""

    @abstractmethod
    def compute_beliefs(self, probes: Sequence[Probe]) -> list[Belief]:
        """For SePer: how much a model believes each probe's gold answer."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def save_pretrained(self, role: Role, folder: Path) -> None: ...

    @abstractmethod
    def save_state(self, folder: Path) -> None:
        """Trained weights and optimizers, in torch's distributed format. Raises OSError."""

    @abstractmethod
    def load_state(self, folder: Path, roles: Sequence[Role]) -> None:
        """Takes what any number of workers saved. Raises OSError."""

    @abstractmethod
    def close(self) -> None:
        """End every process that the group started."""
