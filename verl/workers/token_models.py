"""The policy and the critic as functions from unpadded rows to a value for each policy token."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from verl.workers.flops import forward_flops
from verl.workers.log_probs import token_log_probs
from verl.workers.models import Model, hidden_states
from verl.workers.out_of_memory import shrinking_on_out_of_memory
from verl.workers.packing import PassLimit, PrefixTree, split_into_passes


@dataclass(frozen=True)
class Row:
    ids: Sequence[int]
    policy_positions: Sequence[int]
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # for the loss, one value a policy token

    @property
    def context(self) -> Sequence[int]:
        """Token t is predicted from the state at t - 1, so the last policy token and all after it are never read."""
        return self.ids[: self.policy_positions[-1]]


class TokenModel(ABC):
    def __init__(self, module: Model, dtype: torch.dtype) -> None:
        self.module = module
        self._dtype = dtype
        self.forward_flops = 0  # of all passes so far

    def passes(self, rows: Sequence[Row], limit: PassLimit) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """For each forward pass: the indices of its rows, and the outputs for their policy tokens, end to end."""
        device = self.module.device
        contexts = [row.context for row in rows]
        for indices in split_into_passes(contexts, limit):
            tree = PrefixTree([contexts[index] for index in indices], device)
            members = [rows[index] for index in indices]
            sources = np.concatenate(
                [at[np.array(row.policy_positions) - 1] for at, row in zip(tree.places, members, strict=True)]
            )
            logit_rows = len(np.unique(sources)) if isinstance(self, Policy) else 0
            pairs = int(tree.positions.sum()) + len(tree.ids)
            self.forward_flops += forward_flops(self.module.config, len(tree.ids), pairs, logit_rows)
            targets = torch.tensor([row.ids[at] for row in members for at in row.policy_positions], device=device)
            with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
                hidden = hidden_states(self.module, tree)
            yield indices, self._head(hidden, torch.from_numpy(sources).to(device), targets)

    def predict(self, rows: Sequence[Row], limit: PassLimit, output: str) -> list[Tensor]:
        contexts = [row.context for row in rows]
        return shrinking_on_out_of_memory(lambda: self._predict(rows, limit, output), contexts, limit)

    @torch.no_grad()
    def _predict(self, rows: Sequence[Row], limit: PassLimit, output: str) -> list[Tensor]:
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
