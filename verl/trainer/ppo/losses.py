"""The losses that the driver hands to workers. Each is a weighted sum over tokens, so it can be split at will."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from verl.config.distillation_schema import DistillationLossConfig
from verl.config.schema import ActorConfig
from verl.trainer.ppo.core_algos import (
    compute_value_loss,
    kl_penalty,
    truncated_importance_weights,
)
from verl.trainer.ppo.distillation import DISTILLED, distillation_loss
from verl.trainer.ppo.own_methods import OwnMethod, own_token_loss, padded_loss
from verl.trainer.ppo.policy_losses import LOSSES, Tokens, llds

Tensors = Mapping[str, Tensor]

FRESH = "fresh_share"  # 1 at the tokens that the present weights sampled, if there are others
_LEAST_WEIGHT = 1e-10  # verl's, under the logarithm of a weight that may be 0


@dataclass(frozen=True)
class ActorLoss:
    """The policy loss, less the entropy bonus, plus the KL term, LLDS and a teacher's term."""

    config: ActorConfig
    own: OwnMethod | None = None
    bypasses: bool = False  # the sampler stands for the old policy
    distillation: DistillationLossConfig | None = None

    @property
    def skips(self) -> str | None:
        """Whether tokens, or only whole rows, can be left out where they have no advantage and no teacher."""
        config = self.config
        if self.distillation and not self.distillation.use_task_rewards:
            return "tokens"
        if config.entropy_coeff or config.llds_coef or (config.use_kl_loss and config.kl_loss_coef):
            return None
        if self.own:
            return "rows" if getattr(self.own.function, "skips_rows_without_advantage", False) else None
        return LOSSES[config.policy_loss.loss_mode].skips

    def __call__(self, outputs: Tensors, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
        config, log_probs = self.config, outputs["log_probs"]
        # With one optimizer step a batch, the old policy is the present one and needs no pass of its own.
        trainers = inputs.get("old_log_probs", log_probs.detach())
        old_log_probs = inputs["sampler_log_probs"] if self.bypasses else trainers
        places = (inputs.get(name, torch.zeros_like(log_probs, dtype=torch.long)) for name in ("rows", "turns"))
        tokens = Tokens(
            log_probs, old_log_probs, inputs["advantages"], outputs["entropy"], next(places), next(places), config
        )
        correction = inputs.get("importance_weights")
        if correction is None and (cap := config.tis_imp_ratio_cap):
            correction = truncated_importance_weights(old_log_probs, inputs["sampler_log_probs"], cap)
        loss, metrics = self._policy_loss(tokens, inputs, correction)
        metrics |= {
            "pg_loss": loss,
            "ppo_kl": old_log_probs - log_probs,
            "entropy_loss": outputs["entropy"],
            "sampler_gap": (trainers - inputs["sampler_log_probs"]).abs(),
        }
        if FRESH in inputs:  # Older weights sampled the other tokens, and are meant to differ.
            metrics |= {"sampler_gap": metrics["sampler_gap"] * inputs[FRESH], FRESH: inputs[FRESH]}
        if config.llds_coef:
            metrics["llds_loss"] = llds(tokens)
            loss = loss + config.llds_coef * metrics["llds_loss"]
        if config.entropy_coeff:
            loss = loss - config.entropy_coeff * outputs["entropy"]
        if config.use_kl_loss and config.kl_loss_coef:
            metrics["kl_loss"] = kl_penalty(log_probs, inputs["ref_log_probs"], config.kl_loss_type)
            loss = loss + config.kl_loss_coef * metrics["kl_loss"]
        if (teaching := self.distillation) and DISTILLED in inputs:
            divergence, more = distillation_loss(outputs, inputs, old_log_probs, correction, teaching)
            loss = loss + teaching.distillation_loss_coef * divergence if teaching.use_task_rewards else divergence
            metrics |= more
        return _weighted(loss, metrics, inputs["weights"])

    def _policy_loss(
        self, tokens: Tokens, inputs: Tensors, correction: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """For each token, scaled so that the sum under the driver's weights is the loss that is meant."""
        weights = inputs["weights"]
        if self.own and self.own.is_for_verl:
            of_tokens, of_rows = (float(inputs[name].sum()) for name in ("token_weights", "row_weights"))
            # A sum of this pass alone counts by the pass's share of the tokens or the rows.
            share = {"token-mean": of_tokens, "token-sum": 1.0}.get(self.config.loss_agg_mode, of_rows)
            # A sum that is divided by the mini-batch's sizes needs no share, and `dp_size` undoes it.
            sizes = {
                "dp_size": 1 / share,
                "batch_num_tokens": round(len(weights) / of_tokens),
                "global_batch_size": round(len(tokens.lengths) / of_rows),
            }
            loss, metrics = padded_loss(self.own, tokens, correction, sizes)
            return loss * share / weights.sum(), metrics
        if self.own:
            loss, metrics = own_token_loss(self.own, tokens)
        else:
            method = LOSSES[self.config.policy_loss.loss_mode]
            result = method.function(tokens)
            loss, metrics = result if isinstance(result, tuple) else (result, {})
            loss = loss * inputs["row_weights"] / weights if method.is_by_row else loss
            if method.corrects_by_row and correction is not None:
                correction = tokens.row_mean((correction + _LEAST_WEIGHT).log()).exp()
        return loss if correction is None else loss * correction, metrics


@dataclass(frozen=True)
class CriticLoss:
    clip_range: float

    def __call__(self, outputs: Tensors, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
        values = outputs["values"]
        loss, clipped = compute_value_loss(values, inputs["values"], inputs["returns"], self.clip_range)
        return _weighted(loss, {"vf_loss": loss, "vf_clipfrac": clipped, "vpred_mean": values}, inputs["weights"])


def supervised_loss(outputs: Tensors, inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    return _weighted(-outputs["log_probs"], {"loss": -outputs["log_probs"]}, inputs["weights"])


def _weighted(loss: Tensor, metrics: Tensors, weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    return (loss * weights).sum(), {name: (metric.detach() * weights).sum() for name, metric in metrics.items()}
