"""From scored trajectories to changed weights: log-probabilities, advantages, and the two updates."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor

from verl.config import Budget, Config
from verl.engine import WorkerFailure
from verl.protocol import DataProto
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.losses import ActorLoss, CriticLoss
from verl.trainer.ppo.metrics import Metrics, StepRecord
from verl.trainer.ppo.mini_batches import mini_batches, rows_of
from verl.workers.interface import Workers
from verl.workers.token_models import Row

_ACTOR_INPUTS = ("advantages", "sampler_log_probs", "old_log_probs", "ref_log_probs")
_MAX_SAMPLER_GAP = {torch.float32: 0.01, torch.bfloat16: 0.2}
_MEANS_OVER_TRAINED_ROWS = ("pg_clipfrac", "ppo_kl", "entropy_loss", "sampler_gap")


class Learning:
    def __init__(self, config: Config, budget: Budget, workers: Workers, total_steps: int) -> None:
        self._config, self._budget, self._workers, self._total_steps = config, budget, workers, total_steps
        self.kl_controller = core_algos.KLController(config.algorithm.kl_ctrl)

    def compute_advantages(self, data: DataProto, record: StepRecord) -> None:
        """Run the passes that this configuration needs, and no others, into `data.per_token`."""
        config, workers, per_token, rows = self._config, self._workers, data.per_token, rows_of(data)
        per_token["sampler_log_probs"] = [torch.tensor(trajectory.log_probs) for trajectory in data.trajectories]
        several_steps = len(data) > self._budget.actor_mini_batch or self._budget.actor_epochs > 1
        if several_steps or config.kl_in_reward:
            with record.timing("old_log_prob"):
                per_token["old_log_probs"] = workers.compute_log_prob(rows)
        if config.uses_reference:
            with record.timing("ref"):
                per_token["ref_log_probs"] = workers.compute_ref_log_prob(rows)
        if config.uses_critic:
            with record.timing("values"):
                per_token["values"] = workers.compute_values(rows)
        with record.timing("adv"):
            rewards = per_token["token_level_rewards"] = self._token_rewards(data, record.metrics)
            if config.uses_critic:
                per_token["advantages"], per_token["returns"] = self._gae(rewards, per_token["values"])
            else:
                per_token["advantages"] = per_token["returns"] = self._grpo(rewards, data)

    def update_critic(self, data: DataProto, record: StepRecord) -> None:
        critic = self._config.critic
        lr = core_algos.learning_rate(critic.optim, record.step, self._total_steps)
        loss = CriticLoss(critic.cliprange_value)
        batches = mini_batches(
            data, ("values", "returns"), self._budget.critic_mini_batch, critic.ppo_epochs, record.seed
        )
        with record.timing("update_critic"):
            figures = _combine(self._workers.update("critic", rows, loss, lr) for rows in batches)
        record.metrics |= {f"critic/{name}": value for name, value in (figures | {"lr": lr}).items()}

    def update_actor(self, data: DataProto, record: StepRecord) -> None:
        actor = self._config.actor_rollout_ref.actor
        lr = core_algos.learning_rate(actor.optim, record.step, self._total_steps)
        keys = [key for key in _ACTOR_INPUTS if key in data.per_token]
        batches = mini_batches(
            data, keys, self._budget.actor_mini_batch, actor.ppo_epochs, record.seed, actor.loss_agg_mode
        )
        with record.timing("update_actor"):
            figures = _combine(self._step_actor(rows, lr) for rows in batches) | {"lr": lr}
        self._refuse_a_stale_sampler(figures.get("sampler_gap", 0.0), record.step)
        if self._config.kl_in_loss:
            figures["kl_coef"] = actor.kl_loss_coef
        record.metrics |= {f"actor/{name}": value for name, value in figures.items()}

    def _step_actor(self, rows: list[Row], lr: float) -> dict[str, float]:
        actor = self._config.actor_rollout_ref.actor
        if not actor.entropy_coeff and not self._config.kl_in_loss:
            # A row with no advantage has a gradient of exactly zero. It has already counted in the weights.
            rows = [row for row in rows if row.inputs["advantages"].any()]
        figures = self._workers.update("actor", rows, ActorLoss(actor), lr)
        trained = sum(float(row.inputs["weights"].sum()) for row in rows)
        return {"pg_loss": 0.0} | {
            name: value / trained if name in _MEANS_OVER_TRAINED_ROWS else value for name, value in figures.items()
        }

    def _refuse_a_stale_sampler(self, gap: float, step: int) -> None:
        rollout = self._config.actor_rollout_ref.rollout
        limit = rollout.max_sampler_gap or _MAX_SAMPLER_GAP[self._workers.dtype]
        if rollout.uses_servers and gap > limit:
            raise WorkerFailure(
                f"at step {step}, {rollout.name}'s log-probabilities are {gap:.3g} from the trainer's, so it samples "
                "from stale weights; this step is not saved. Set actor_rollout_ref.rollout.weight_update=restart, or, "
                f"if the gap is only noise, raise actor_rollout_ref.rollout.max_sampler_gap from {limit}"
            )

    def _token_rewards(self, data: DataProto, metrics: Metrics) -> list[Tensor]:
        """The score on the last policy token, less the KL penalty on each."""
        rewards = [torch.zeros(len(trajectory.log_probs)) for trajectory in data.trajectories]
        for row, trajectory in zip(rewards, data.trajectories, strict=True):
            row[-1] = trajectory.reward
        if not self._config.kl_in_reward:
            return rewards
        pairs = zip(data.per_token["old_log_probs"], data.per_token["ref_log_probs"], strict=True)
        kls = [core_algos.kl_penalty(old, ref, self._config.algorithm.kl_penalty) for old, ref in pairs]
        weight, mean_kl = self.kl_controller.value, fmean(float(kl.mean()) for kl in kls)
        self.kl_controller.update(mean_kl, len(data))
        metrics |= {"critic/kl": mean_kl, "critic/kl_coeff": weight}
        return [row - weight * kl for row, kl in zip(rewards, kls, strict=True)]

    def _gae(self, rewards: list[Tensor], values: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        gamma, lam = self._config.algorithm.gamma, self._config.algorithm.lam
        pairs = [core_algos.compute_gae_advantage_return(*row, gamma, lam) for row in zip(rewards, values, strict=True)]
        return core_algos.whiten([advantages for advantages, _ in pairs]), [returns for _, returns in pairs]

    def _grpo(self, rewards: list[Tensor], data: DataProto) -> list[Tensor]:
        groups = [trajectory.group for trajectory in data.trajectories]
        advantages = core_algos.compute_grpo_outcome_advantage(
            [float(row.sum()) for row in rewards], groups, self._config.algorithm.norm_adv_by_std_in_grpo
        )
        return [torch.full_like(row, advantage) for row, advantage in zip(rewards, advantages, strict=True)]


def _combine(steps: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Means over optimizer steps, and the count of those that were skipped."""
    values: dict[str, list[float]] = defaultdict(list)
    for figures in steps:
        for name, value in figures.items():
            values[name].append(value)
    return {name: sum(each) if name == "skipped_updates" else fmean(each) for name, each in values.items()}
