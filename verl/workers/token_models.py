"""The policy and the critic as functions from unpadded rows to a value for each policy token."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from verl.workers.log_probs import token_log_probs
from verl.workers.models import Model, hidden_states
from verl.workers.packing import PassLimit, PrefixTree, split_into_passes


@dataclass(frozen=True)
class Row:
    ids: Sequence[int]
    policy_positions: Sequence[int]
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # for the loss, one value a policy token


class TokenModel(ABC):
    def __init__(self, module: Model, dtype: torch.dtype) -> None:
        self.module = module
        self._dtype = dtype

    def passes(self, rows: Sequence[Row], limit: PassLimit) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """For each forward pass: the indices of its rows, and the outputs for their policy tokens, end to end."""
        device = self.module.device
        # Token t is predicted from the state at t - 1, so the last policy token and all after it are never read.
        contexts = [row.ids[: row.policy_positions[-1]] for row in rows]
        for indices in split_into_passes(contexts, limit):
            tree = PrefixTree([contexts[index] for index in indices], device)
            members = [rows[index] for index in indices]
            sources = [at[np.array(row.policy_positions) - 1] for at, row in zip(tree.places, members, strict=True)]
            targets = torch.tensor([row.ids[at] for row in members for at in row.policy_positions], device=device)
            with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
                hidden = hidden_states(self.module, tree)
            yield indices, self._head(hidden, torch.from_numpy(np.concatenate(sources)).to(device), targets)

    @torch.no_grad()
    def predict(self, rows: Sequence[Row], limit: PassLimit, output: str) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for indices, outputs in self.passes(rows, limit):
            sizes = [len(rows[index].policy_positions) for index in indices]
            results.update(zip(indices, outputs[output].cpu().split(sizes), strict=True))
        return [results[index] for index in range(len(rows))]

    @abstractmethod
    def _head(self, hidden: Tensor, sources: Tensor, targets: Tensor) -> dict[str, Tensor]: ...


class Policy(TokenModel):
    def __init__(self, module: Model, dtype: torch.dtype, temperature: float) -> None:
        super().__init__(module, dtype)
        self._temperature = temperature

    def _head(self, hidden: Tensor, sources: Tensor, targets: Tensor) -> dict[str, Tensor]:
        weight = self.module.get_output_embeddings().weight
        log_probs, entropy = token_log_probs(hidden.to(self._dtype), weight, sources, targets, self._temperature)
        return {"log_probs": log_probs, "entropy": entropy}


class Critic(TokenModel):
    def _head(self, hidden: Tensor, sources: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"values": self.module.score(hidden[sources].float())[:, 0]}
