"""From scored trajectories to changed weights: log-probabilities, advantages, and the two updates."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from verl.config import Budget, Config
from verl.config.methods import ESTIMATOR_KEY, LOSS_KEY, describe_unknown_method
from verl.data.tokenizer import Tokenizer
from verl.errors import UserError, WorkerFailure
from verl.models.token_models import Row
from verl.protocol import DataProto
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.answer_loss import WithAnswerLoss, gold_answer_rows, with_gold_answers
from verl.trainer.ppo.distillation import DISTILLED, TEACHER_INPUTS, teacher_inputs, to_distil
from verl.trainer.ppo.estimators import ESTIMATORS, Estimator, Rollouts, branching, gae_with_returns
from verl.trainer.ppo.losses import FRESH, ActorLoss, CriticLoss
from verl.trainer.ppo.metrics import StepState
from verl.trainer.ppo.mini_batches import by_trajectory, mini_batches, rows_of
from verl.trainer.ppo.own_methods import OwnMethod, own_advantages
from verl.trainer.ppo.policy_losses import LOSSES
from verl.trainer.ppo.rollout_correction import accepted_tokens, importance_weights
from verl.trainer.ppo.schedule import Schedule
from verl.workers.interface import Workers

_ACTOR_INPUTS = ("advantages", "sampler_log_probs", "old_log_probs", "ref_log_probs")
_MORE_ACTOR_INPUTS = ("turns", "importance_weights", "accepted", "places", FRESH, *TEACHER_INPUTS)
_CRITIC_INPUTS = ("values", "returns")
_MAX_SAMPLER_GAP = {torch.float32: 0.01, torch.bfloat16: 0.2}
_MOST_STALE_WEIGHT = 2.0
_LEAST_FRESH_SHARE = 0.05  # The gap over fewer tokens would be noise.
_SUMS = (
    *("pg_loss", "kl_loss", "llds_loss", "answer_loss", "distillation/loss", "vf_loss"),
    *("grad_norm", "skipped_updates"),
)


def load_methods(config: Config) -> tuple[Estimator, OwnMethod | None]:
    """The estimator, and the loss if it is the user's own. A library may replace a built-in name."""
    estimator, loss = config.algorithm.adv_estimator, config.actor_rollout_ref.actor.policy_loss.loss_mode
    own_estimator, own_loss = OwnMethod.find(config, ESTIMATOR_KEY, estimator), OwnMethod.find(config, LOSS_KEY, loss)
    if not own_loss and loss not in LOSSES:
        raise UserError(describe_unknown_method(LOSS_KEY, loss))
    if not config.learns_from_rewards:
        return lambda rollouts: [torch.zeros_like(each) for each in rollouts.kl_penalties], None
    if own_estimator:
        return partial(own_advantages, own_estimator), own_loss
    if estimator not in ESTIMATORS:
        raise UserError(describe_unknown_method(ESTIMATOR_KEY, estimator))
    return branching if config.branches else ESTIMATORS[estimator], own_loss


class Updater:
    def __init__(
        self, config: Config, budget: Budget, workers: Workers, total_steps: int, tokenizer: Tokenizer | None = None
    ) -> None:
        """Only the supervised term on gold answers needs the `tokenizer`."""
        self._tokenizer = tokenizer
        self._config = config
        self._budget = budget
        self._workers = workers
        self._estimator, self._own_loss = load_methods(config)
        self.schedule = Schedule(config, total_steps)
        self.kl_controller = core_algos.KLController(config.algorithm.kl_ctrl)

    def compute_advantages(self, data: DataProto, step_state: StepState) -> None:
        """Run the passes that this configuration needs, and no others, into `data.per_token`."""
        config = self._config
        workers = self._workers
        per_token = data.per_token
        rows = rows_of(data)
        per_token["sampler_log_probs"] = [torch.tensor(trajectory.log_probs) for trajectory in data.trajectories]
        if (version := data.meta_info.get("version")) is not None:
            fresh = [torch.tensor([each == version for each in own.versions]).float() for own in data.trajectories]
            if not all(each.all() for each in fresh):
                per_token[FRESH] = fresh
        several_steps = len(data.episodes) > self._budget.actor_mini_batch or self._budget.actor_epochs > 1
        correction = config.algorithm.rollout_correction
        if (
            (several_steps and not correction.bypass_mode)
            or config.kl_in_reward
            or correction.compares_with_the_trainer
        ):
            with step_state.timing("old_log_prob"):
                per_token["old_log_probs"] = by_trajectory(data, workers.compute_log_prob(rows))
        if config.uses_reference:
            with step_state.timing("ref"):
                per_token["ref_log_probs"] = by_trajectory(data, workers.compute_ref_log_prob(rows))
            policy = torch.cat(per_token.get("old_log_probs") or per_token["sampler_log_probs"])
            divergence = core_algos.kl_penalty(policy, torch.cat(per_token["ref_log_probs"]), "low_var_kl")
            step_state.metrics["kl_divergence"] = float(divergence.mean())
        if config.uses_critic:
            with step_state.timing("values"):
                per_token["values"] = by_trajectory(data, workers.compute_values(rows))
        if config.distillation.enabled and self.schedule.trains_actor(step_state.step):
            chosen = to_distil(data.trajectories, config)
            step_state.metrics["actor/distillation/share"] = fmean(chosen)
            if any(chosen):
                by_row = [own for own, each in zip(chosen, data.trajectories, strict=True) for _ in each.own_segments]
                with step_state.timing("teacher"):
                    scores = teacher_inputs(workers, rows, by_row, config.distillation.distillation_loss)
                per_token |= {name: by_trajectory(data, values) for name, values in scores.items()}
        with step_state.timing("adv"):
            rollouts = Rollouts(
                data.trajectories, self._kl_penalties(data, step_state), config.algorithm, per_token.get("values", ())
            )
            per_token["token_level_rewards"] = rollouts.token_rewards
            per_token["advantages"] = per_token["returns"] = list(map(torch.as_tensor, self._estimator(rollouts)))
            if config.uses_critic:
                per_token["returns"] = [returns for _, returns in gae_with_returns(rollouts)]
            per_token["turns"] = [torch.from_numpy(np.arange(len(each)).repeat(each)) for each in rollouts.turn_lengths]
            if correction.compares_with_the_trainer:
                self._correct(per_token, step_state)

    def _correct(self, per_token: dict[str, list[Tensor]], step_state: StepState) -> None:
        correction = self._config.algorithm.rollout_correction
        pairs = zip(per_token["old_log_probs"], per_token["sampler_log_probs"], strict=True)
        log_ratios = [trainer - sampler for trainer, sampler in pairs]
        if correction.weighs:
            per_token["importance_weights"] = importance_weights(log_ratios, correction)
            weights = torch.cat(per_token["importance_weights"])
            step_state.metrics["rollout_corr/rollout_is_mean"] = float(weights.mean())
        if correction.rollout_rs:
            per_token["accepted"] = [accepted_tokens(row, correction).clone() for row in log_ratios]
            rejected = ~torch.cat(per_token["accepted"])
            step_state.metrics["rollout_corr/rollout_rs_masked_fraction"] = float(rejected.float().mean())

    def update_critic(self, data: DataProto, step_state: StepState) -> None:
        critic = self._config.critic
        lr = self.schedule.lr("critic", step_state.step) * step_state.lr_scale
        loss = CriticLoss(critic.cliprange_value)
        batches = mini_batches(
            data,
            _CRITIC_INPUTS,
            self._budget.critic_mini_batch,
            critic.ppo_epochs,
            step_state.seed,
            critic.loss_agg_mode,
            critic.loss_scale_factor or self._config.data.max_response_length,
        )
        with step_state.timing("update_critic"):
            metrics = _combine(_as_means(self._workers.update("critic", rows, loss, lr), rows) for rows in batches)
        step_state.metrics |= {f"critic/{name}": value for name, value in (metrics | {"lr": lr}).items()}

    def update_actor(self, data: DataProto, step_state: StepState) -> None:
        actor = self._config.actor_rollout_ref.actor
        lr = self.schedule.lr("actor", step_state.step) * step_state.lr_scale
        scale = actor.loss_scale_factor or self._config.data.max_response_length
        kl_coef = actor.kl_loss_coef * step_state.kl_scale * self._config.learns_from_rewards
        corrected = replace(actor, kl_loss_coef=kl_coef, loss_scale_factor=scale)
        if FRESH in data.per_token:  # The clip stays centred on the present weights, so stale tokens are weighed.
            corrected = replace(corrected, tis_imp_ratio_cap=actor.tis_imp_ratio_cap or _MOST_STALE_WEIGHT)
        teaching = self._config.distillation.distillation_loss if self._config.distillation.enabled else None
        loss = ActorLoss(corrected, self._own_loss, self._config.algorithm.rollout_correction.bypass_mode, teaching)
        if self._config.algorithm.drop_invalid_episodes:
            data = data.select([index for index, each in enumerate(data.trajectories) if not each.has_invalid_turn])
            step_state.metrics["actor/episodes"] = len(data.episodes)
        if self._config.algorithm.drop_unfinished_episodes:
            data = data.select([index for index, each in enumerate(data.trajectories) if not each.ran_out])
            step_state.metrics["actor/episodes"] = len(data.episodes)
        answers: dict[int, Row] = {}
        if actor.answer_loss_coef:
            assert self._tokenizer
            answers = gold_answer_rows(data.trajectories, self._tokenizer)
            data.per_token["places"] = [
                torch.full((len(each.log_probs),), at) for at, each in enumerate(data.trajectories)
            ]
            step_state.metrics["actor/gold_answers"] = len(answers)
        keys = [key for key in (*_ACTOR_INPUTS, *_MORE_ACTOR_INPUTS) if key in data.per_token]
        batches = mini_batches(
            data, keys, self._budget.actor_mini_batch, actor.ppo_epochs, step_state.seed, actor.loss_agg_mode, scale
        )
        with step_state.timing("update_actor"):
            metrics = _combine(self._step_actor(rows, answers, loss, lr, step_state.max_grad_norm) for rows in batches)
        metrics["lr"] = lr
        if FRESH in metrics:
            gap = metrics.pop("sampler_gap")
            metrics |= {"sampler_gap": gap / metrics[FRESH]} if metrics[FRESH] >= _LEAST_FRESH_SHARE else {}
        self._refuse_a_stale_sampler(metrics.get("sampler_gap", 0.0), step_state.step)
        if self._config.kl_in_loss:
            metrics["kl_coef"] = loss.config.kl_loss_coef
        step_state.metrics |= {f"actor/{name}": value for name, value in metrics.items()}

    def _step_actor(
        self, rows: list[Row], answers: Mapping[int, Row], loss: ActorLoss, lr: float, max_grad_norm: float
    ) -> dict[str, float]:
        places = dict.fromkeys(int(row.inputs["places"][0]) for row in rows if answers)
        own = [answers[at] for at in places if at in answers]
        template = rows[0].inputs if own else {}
        if loss.skips:  # they have already counted in the weights
            rows = [row for row in rows if _is_distilled(row) or row.inputs["advantages"].any()]
        if loss.skips == "tokens":
            rows = [row if _is_distilled(row) else row.where("advantages") for row in rows]
        trained = with_gold_answers(rows, own, template) if own else rows
        metrics = self._workers.update("actor", trained, WithAnswerLoss(loss) if own else loss, lr, max_grad_norm)
        return {"pg_loss": 0.0} | _as_means(metrics, rows)

    def _refuse_a_stale_sampler(self, gap: float, step: int) -> None:
        rollout = self._config.actor_rollout_ref.rollout
        limit = rollout.max_sampler_gap or _MAX_SAMPLER_GAP[self._workers.dtype]
        if gap <= limit or math.isnan(gap):  # the guard sees to a NaN
            return
        cause = "from stale weights" if rollout.uses_servers else "by other arithmetic"
        remedy = "rollout.weight_update=restart" if rollout.uses_servers else "model.fast_paths=false"
        raise WorkerFailure(
            f"at step {step}, {rollout.name}'s log-probabilities are {gap:.3g} from the trainer's, so it samples "
            f"{cause}; this step is not saved. Set actor_rollout_ref.{remedy}, or, if the gap is only noise, "
            f"raise actor_rollout_ref.rollout.max_sampler_gap from {limit}"
        )

    def _kl_penalties(self, data: DataProto, step_state: StepState) -> list[Tensor]:
        if not self._config.kl_in_reward:
            return [torch.zeros(len(trajectory.log_probs)) for trajectory in data.trajectories]
        pairs = zip(data.per_token["old_log_probs"], data.per_token["ref_log_probs"], strict=True)
        kls = [core_algos.kl_penalty(old, ref, self._config.algorithm.kl_penalty) for old, ref in pairs]
        weight = self.kl_controller.value * step_state.kl_scale
        mean_kl = fmean(float(kl.mean()) for kl in kls)
        self.kl_controller.update(mean_kl, len(data.episodes))
        step_state.metrics |= {"critic/kl": mean_kl, "critic/kl_coeff": weight}
        return [weight * kl for kl in kls]


def _is_distilled(row: Row) -> bool:
    return DISTILLED in row.inputs and bool(row.inputs[DISTILLED].any())


def _as_means(metrics: Mapping[str, float], rows: list[Row]) -> dict[str, float]:
    """Workers return weighted sums, and the weights of the rows that were trained on need not add up to 1."""
    trained, distilled = (
        sum(float(row.inputs["weights"].sum()) for row in each) for each in (rows, filter(_is_distilled, rows))
    )
    totals = {name: distilled if name.startswith("distillation/") else trained for name in metrics}
    return {
        name: value if name in _SUMS else value / totals[name]
        for name, value in metrics.items()
        if name in _SUMS or totals[name]
    }


def _combine(steps: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Means over optimizer steps, and the count of those that were skipped."""
    values: dict[str, list[float]] = defaultdict(list)
    for metrics in steps:
        for name, value in metrics.items():
            values[name].append(value)
    if "skipped_updates" in values:
        values["skipped_share"] = values["skipped_updates"]
    return {name: sum(each) if name == "skipped_updates" else fmean(each) for name, each in values.items()}
