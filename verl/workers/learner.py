"""A model and its optimizer. The driver weighs each token and the learner only sums, so no split changes a gradient."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from verl.config.schema import LearnerConfig
from verl.workers.out_of_memory import shrinking_on_out_of_memory
from verl.workers.packing import PassLimit
from verl.workers.token_models import Row, TokenModel

# (the model's outputs, the rows' inputs) -> (the loss, figures to log), each already weighted and summed
Loss = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]


class Learner:
    def __init__(self, model: TokenModel, config: LearnerConfig, limit: PassLimit, recompute: bool) -> None:
        self.model = model
        self.limit = limit
        self._grad_clip = config.grad_clip
        self._weights: dict[str, Tensor] = dict(model.module.named_parameters())
        optim = config.optim
        self._optimizer = torch.optim.AdamW(
            self._weights.values(), betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )
        if recompute:
            model.module.activation_checkpointing_enable({"use_reentrant": False})

    def update(self, rows: Sequence[Row], loss: Loss, lr: float) -> dict[str, float]:
        """One optimizer step, also when there are no rows. A gradient that is not finite changes nothing."""
        figures = self.accumulate_gradient(rows, loss)
        for weight in self._weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        grad_norm = float(torch.nn.utils.clip_grad_norm_(self._weights.values(), self._grad_clip))
        if finite := math.isfinite(grad_norm):
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return figures | {"grad_norm": grad_norm, "skipped_updates": float(not finite)}

    def accumulate_gradient(self, rows: Sequence[Row], loss: Loss) -> dict[str, float]:
        contexts = [row.context for row in rows]
        return shrinking_on_out_of_memory(lambda: self._accumulate_from_zero(rows, loss), contexts, self.limit)

    def _accumulate_from_zero(self, rows: Sequence[Row], loss: Loss) -> dict[str, float]:
        self._optimizer.zero_grad()  # a backward pass that ran out of memory has left part of a gradient
        totals: dict[str, float] = defaultdict(float)
        self.model.module.train()  # only gradient checkpointing reads this: no dropout is ever applied
        for indices, outputs in self.model.passes(rows, self.limit):
            inputs = {
                name: torch.cat([rows[index].inputs[name] for index in indices]).to(self.model.module.device)
                for name in rows[0].inputs
            }
            value, figures = loss(outputs, inputs)
            value.backward()
            for name, figure in figures.items():
                totals[name] += figure.item()
        self.model.module.eval()
        return dict(totals)

    def state_dict(self) -> dict[str, Any]:
        """Live tensors. AdamW makes its own at its first step, which a checkpoint may come before."""
        for weight in self._weights.values():
            if not self._optimizer.state[weight]:
                self._optimizer.state[weight] = {
                    "step": torch.zeros((), device=weight.device),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }
        return {
            "model": {name: weight.detach() for name, weight in self._weights.items()},
            "optimizer": {name: dict(self._optimizer.state[weight]) for name, weight in self._weights.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()
        for name in self._weights:
            own["model"][name].copy_(state["model"][name])
            for key, tensor in own["optimizer"][name].items():
                tensor.copy_(state["optimizer"][name][key])
