"""The policy and the critic as functions from unpadded rows to a value for each policy token."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from verl.models.fast_paths import NO_FAST_PATHS, FastPaths
from verl.models.flops import forward_flops, shape_of
from verl.models.loading import Model, hidden_states, is_tuned, logit_cap, strict_kernels
from verl.models.log_probs import log_probs_of_logits, token_log_probs
from verl.models.out_of_memory import shrinking_on_out_of_memory
from verl.models.packing import PassLimit, PrefixTree, split_into_passes
from verl.models.transfer import upload
from verl.models.working_copies import working_copies

CANDIDATES = "candidates"  # an input with a row of further ids for each token, whose log-probabilities the loss needs


@dataclass(frozen=True)
class Row:
    ids: Sequence[int]
    policy_positions: Sequence[int]
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # for the loss, one value a policy token

    @property
    def context(self) -> Sequence[int]:
        """Token t is predicted from the state at t - 1, so the last policy token and all after it are never read."""
        return self.ids[: self.policy_positions[-1]]

    def where(self, name: str) -> "Row":
        """Only the policy tokens whose input `name` is not 0. What follows the last of them is then never computed."""
        kept = self.inputs[name] != 0
        positions = list(compress(self.policy_positions, kept.tolist()))
        return Row(self.ids, positions, {key: values[kept] for key, values in self.inputs.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """A small array pickles ten times as fast as a tensor, and a view of one takes only its own values along."""
        arrays = {key: values.numpy(force=True) for key, values in self.inputs.items()}
        return _row_of_arrays, (self.ids, self.policy_positions, arrays)


def _row_of_arrays(ids: Sequence[int], policy_positions: Sequence[int], arrays: Mapping[str, np.ndarray]) -> Row:
    return Row(ids, policy_positions, {key: torch.tensor(values) for key, values in arrays.items()})


# torch.compile makes a graph of its own for a size of 1, and the other ranks would wait for that.
_FILLER = Row([0] * 16, range(8, 16))


class TokenModel(nn.Module, ABC):
    """A module itself, so that FSDP gathers the head's weights with the rest."""

    def __init__(self, module: Model, dtype: torch.dtype, fast: FastPaths = NO_FAST_PATHS) -> None:
        super().__init__()
        self.module: Model = module
        self._shape = shape_of(module.config)
        self.dtype = dtype
        self.fast = fast
        self.device: torch.device = module.device  # where it computes, also while its weights are offloaded
        self.ranks = 1
        self.forward_flops = 0  # of all passes so far

    @contextmanager
    def in_compute_dtype(self) -> Iterator[None]:
        """For a series of passes, forward and backward. FSDP casts by itself."""
        casts = is_tuned(self.module) and self.ranks == 1
        with strict_kernels(self.device), working_copies(self.module, self.dtype) if casts else nullcontext():
            yield

    def passes(self, rows: Sequence[Row], limit: PassLimit) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """For each forward pass: the indices of its rows, and the outputs for their policy tokens, end to end.

        Every pass is a collective under FSDP, so a rank with less to do adds passes that have no rows.
        """
        limit = limit if is_tuned(self.module) else replace(limit, rows=1)
        plan = list(split_into_passes([row.context for row in rows], limit))
        if self.ranks > 1:
            most = torch.tensor(len(plan), device=self.device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            plan += [[]] * (int(most) - len(plan))
        for indices in plan:
            yield indices, self([rows[index] for index in indices] or [_FILLER])

    def forward(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        tree = PrefixTree([row.context for row in rows], self.device, self.fast)
        sources = np.concatenate(
            [at[np.array(row.policy_positions) - 1] for at, row in zip(tree.places, rows, strict=True)]
        )
        read = np.unique(sources)
        tree.read = upload(read, self.device)
        unread = len(tree.ids) - len(read) if is_tuned(self.module) else 0
        logit_rows = len(read) if isinstance(self, Policy) else 0
        self.forward_flops += forward_flops(self._shape, tree.context_lengths, logit_rows, unread)
        targets = np.array([row.ids[at] for row in rows for at in row.policy_positions])
        if CANDIDATES in rows[0].inputs:
            targets = np.column_stack([targets, torch.cat([row.inputs[CANDIDATES] for row in rows]).numpy()])
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if not is_tuned(self.module):
                return self._plain(tree.ids[None], sources, targets)
            hidden = hidden_states(self.module, tree)
        return self._head(hidden, sources, targets)

    def predict(self, rows: Sequence[Row], limit: PassLimit, output: str) -> list[Tensor]:
        contexts = [row.context for row in rows]
        with self.in_compute_dtype():
            return shrinking_on_out_of_memory(lambda: self._predict(rows, limit, output), contexts, limit)

    @torch.no_grad()
    def _predict(self, rows: Sequence[Row], limit: PassLimit, output: str) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for indices, outputs in self.passes(rows, limit):
            if indices:
                parts = outputs[output].cpu().split([len(rows[index].policy_positions) for index in indices])
                # Copies, since a view would be sent to the driver with all of its pass.
                results.update(zip(indices, map(torch.clone, parts), strict=True))
        return [results[index] for index in range(len(rows))]

    @abstractmethod
    def _head(self, hidden: Tensor, sources: np.ndarray, targets: np.ndarray) -> dict[str, Tensor]: ...

    @abstractmethod
    def _plain(self, ids: Tensor, sources: np.ndarray, targets: np.ndarray) -> dict[str, Tensor]:
        """One row, through the model's own attention."""


class Policy(TokenModel):
    def __init__(self, module: Model, dtype: torch.dtype, temperature: float, fast: FastPaths = NO_FAST_PATHS) -> None:
        super().__init__(module, dtype, fast)
        self._temperature = temperature

    def _head(self, hidden: Tensor, sources: np.ndarray, targets: np.ndarray) -> dict[str, Tensor]:
        weight = self.module.get_output_embeddings().weight
        cap = logit_cap(self.module)
        return _outputs(*token_log_probs(hidden.to(self.dtype), weight, sources, targets, self._temperature, cap))

    def _plain(self, ids: Tensor, sources: np.ndarray, targets: np.ndarray) -> dict[str, Tensor]:
        logits = self._plain_logits(ids, sources)
        return _outputs(*log_probs_of_logits(logits, upload(targets, self.device), self._temperature))

    def _plain_logits(self, ids: Tensor, sources: np.ndarray) -> Tensor:
        kept = upload(sources, self.device)
        if "logits_to_keep" in inspect.signature(self.module.forward).parameters:
            return cast(Tensor, self.module(input_ids=ids, use_cache=False, logits_to_keep=kept).logits[0])
        return cast(Tensor, self.module(input_ids=ids, use_cache=False).logits[0, kept])


def _outputs(log_probs: Tensor, entropy: Tensor) -> dict[str, Tensor]:
    if log_probs.ndim == 1:
        return {"log_probs": log_probs, "entropy": entropy}
    return {"log_probs": log_probs[:, 0], "entropy": entropy, "candidate_log_probs": log_probs[:, 1:]}


class Critic(TokenModel):
    def _head(self, hidden: Tensor, sources: np.ndarray, targets: np.ndarray) -> dict[str, Tensor]:
        head = getattr(self.module, "score", None) or self.module.classifier
        return {"values": hidden[upload(sources, self.device)].float() @ head.weight[0].float() + head.bias.float()}

    def _plain(self, ids: Tensor, sources: np.ndarray, targets: np.ndarray) -> dict[str, Tensor]:
        hidden = self.module.base_model(input_ids=ids, use_cache=False)[0][0]
        with torch.autocast(self.device.type, enabled=False):
            return self._head(hidden, sources, targets)
