"""A model and its optimizer. The driver weighs each token and the learner only sums, so no split changes a gradient."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from verl.config.schema import LearnerConfig
from verl.models.cpu_tuning import zeros_off_the_heap
from verl.models.out_of_memory import shrinking_on_out_of_memory
from verl.models.packing import PassLimit
from verl.models.token_models import Row, TokenModel
from verl.models.transfer import upload

# (the model's outputs, the rows' inputs) -> (the loss, metrics to log), each already weighted and summed
Loss = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]


class Learner:
    def __init__(self, model: TokenModel, config: LearnerConfig, limit: PassLimit) -> None:
        self.model = model
        self.limit = limit
        self._grad_clip = config.grad_clip
        self._optimizer_device = model.device
        self._weights: dict[str, Tensor] = {
            name: weight for name, weight in model.module.named_parameters() if weight.requires_grad
        }
        optim = config.optim
        self._optimizer = torch.optim.AdamW(
            self._weights.values(), betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )

    @property
    def steps(self) -> int:
        """The optimizer's own count, which a checkpoint restores and a skipped update leaves alone."""
        return next((int(state["step"]) for state in self._optimizer.state.values() if state), 0)

    def update(self, rows: Sequence[Row], loss: Loss, lr: float, max_grad_norm: float = math.inf) -> dict[str, float]:
        """One optimizer step, also when there are no rows. A gradient that is too large changes nothing."""
        metrics = self.accumulate_gradient(rows, loss)
        for weight in self._weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), self._grad_clip)
        grad_norm = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if is_sound := math.isfinite(grad_norm) and grad_norm <= max_grad_norm:
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics | {"grad_norm": grad_norm, "skipped_updates": float(not is_sound)}

    def accumulate_gradient(self, rows: Sequence[Row], loss: Loss) -> dict[str, float]:
        contexts = [row.context for row in rows]
        with self.model.in_compute_dtype():
            return shrinking_on_out_of_memory(lambda: self._accumulate_from_zero(rows, loss), contexts, self.limit)

    def allocate_moments(self) -> None:
        """AdamW makes them at its first step. A checkpoint may come before, and so does a server's claim on memory."""
        device = self._optimizer_device
        for weight in self._weights.values():
            if not self._optimizer.state[weight]:
                moments = {name: torch.zeros_like(weight).to(device) for name in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[weight] = {"step": torch.zeros((), device=device), **moments}

    def state_dict(self) -> dict[str, Any]:
        """The tensors are live."""
        self.allocate_moments()
        return {
            "model": {name: weight.detach() for name, weight in self._weights.items()},
            "optimizer": {name: dict(self._optimizer.state[weight]) for name, weight in self._weights.items()},
        }

    def move_optimizer(self, device: torch.device) -> None:
        self._optimizer_device = device
        for state in self._optimizer.state.values():
            state.update({name: tensor.to(device, non_blocking=True) for name, tensor in state.items()})

    def _set_gradients_aside(self) -> None:
        """They would settle among the first pass's activations, and leave holes too small for those of the next."""
        for weight in self._weights.values():
            if weight.is_cpu and weight.grad is None and not isinstance(weight, DTensor):
                weight.grad = zeros_off_the_heap(weight, *weight.shape)

    def _accumulate_from_zero(self, rows: Sequence[Row], loss: Loss) -> dict[str, float]:
        self._optimizer.zero_grad()  # a backward pass that ran out of memory has left part of a gradient
        totals: dict[str, Tensor] = {}  # they stay on the device, so that no pass waits for the one before
        self.model.train()  # only gradient checkpointing reads this: no dropout is ever applied
        for indices, outputs in self.model.passes(rows, self.limit):
            if not indices:
                (0 * next(iter(outputs.values())).sum()).backward()
                continue
            if not totals and len(indices) < len(rows):
                self._set_gradients_aside()
            inputs = {
                name: upload(torch.cat([rows[index].inputs[name] for index in indices]), self.model.device)
                for name in rows[0].inputs
            }
            value, metrics = loss(outputs, inputs)
            (value * self.model.ranks).backward()  # FSDP takes the mean over ranks, and the sum is meant
            for name, metric in metrics.items():
                totals[name] = totals.get(name, 0.0) + metric.detach().double()
        self.model.eval()
        return {name: total.item() for name, total in totals.items()}
