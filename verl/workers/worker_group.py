"""A run's models, in this process. Under Ray each worker holds one, with its shard of the models."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from verl.config import Budget, Config
from verl.config.rollout_schema import LogProbConfig
from verl.config.schema import CriticConfig, LearnerConfig, OffloadConfig
from verl.data.tokenizer import Tokenizer
from verl.frozen.generator import load_frozen
from verl.hub import ADAPTER_FOLDER
from verl.models import lora, sharding
from verl.models.cpu_tuning import HeapTrimmer, keep_freed_memory
from verl.models.fast_paths import NO_FAST_PATHS
from verl.models.loading import (
    choose_device,
    choose_dtype,
    choose_kernels,
    load_critic,
    load_policy,
    recompute_activations,
    takes_tuned_path,
)
from verl.models.packing import PassLimit, pass_limit
from verl.models.portable import make_portable
from verl.models.token_models import Critic, Policy, Row, TokenModel
from verl.models.weights import Weights, frozen_model, rounded_in, save_model, skeleton_of, whole_weights
from verl.utils.reward_score.seper_reward import Belief, Probe, SePer
from verl.workers.belief import measure_beliefs
from verl.workers.fast_path_check import choose_fast_paths
from verl.workers.interface import Role, Usage, Workers
from verl.workers.learner import Learner, Loss
from verl.workers.offload import Offloader, move_weights
from verl.workers.teacher import load_teacher
from verl.workers.usage import UsageMeter


class WorkerGroup(Workers):
    def __init__(
        self,
        config: Config,
        budget: Budget,
        tokenizer: Tokenizer,
        *,
        reference: bool = False,
        critic: bool = False,
        seper: bool = False,
        teacher: bool = False,
        mesh: DeviceMesh | None = None,
    ) -> None:
        self._config = config.actor_rollout_ref
        self.budget = budget
        self._tokenizer = tokenizer
        self._mesh = mesh
        model, rollout = self._config.model, self._config.rollout
        self.device = choose_device(config.trainer.device)
        self.dtype = choose_dtype(model.dtype, self.device)
        if self.device.type == "cpu":
            keep_freed_memory()
        self._trim_heap = HeapTrimmer()
        choose_kernels(config.is_deterministic(self.device.type))

        self._is_tuned = takes_tuned_path(model.path, model.tuned, budget.episode.tokens)
        self.fast = choose_fast_paths(config, self.device, self.dtype, learns=True) if self._is_tuned else NO_FAST_PATHS
        self._offloader = Offloader(self.device)
        actor = Policy(load_policy(model.path, self._is_tuned), self.dtype, rollout.temperature, self.fast)
        self.skeletons = {"actor": skeleton_of(actor.module, self.device)}
        if model.lora_rank:
            lora.add_adapters(actor.module, model, config.trainer.seed)
        # FSDP wants one dtype in a layer; alone, the frozen base under an adapter need not be fp32.
        self._frozen_dtype = torch.float32 if mesh else self.dtype
        self._originals = {"actor": rounded_in(actor.module, self._frozen_dtype)}
        self.learners: dict[Role, Learner] = {
            "actor": self._learner("actor", actor, self._config.actor, self._config.actor.fsdp_config)
        }
        if critic:
            is_tuned = takes_tuned_path(config.critic.model.path, model.tuned, budget.episode.tokens)
            fast = self.fast
            if config.critic.model.path != model.path and is_tuned:
                fast = choose_fast_paths(config, self.device, self.dtype, learns=True, critic=True)
            values = Critic(load_critic(config.critic.model.path, is_tuned), self.dtype, fast)
            self.skeletons["critic"] = skeleton_of(values.module, self.device)
            self.learners["critic"] = self._learner("critic", values, config.critic, config.critic.model.fsdp_config)
        self.roles = tuple(self.learners)
        for role, model_config in (("actor", model), ("critic", config.critic.model)):
            if role in self.learners and model_config.enable_gradient_checkpointing:
                recompute_activations(self.learners[role].model.module)
        self._reference = self._load_reference() if reference and not model.lora_rank else None
        self._teacher = load_teacher(config, budget, self.device, self.dtype, mesh) if teacher else None
        if self._teacher and self._config.ref.fsdp_config.param_offload:
            self._offloader.add("teacher", partial(move_weights, self._teacher))
        self._scoring_limits = {
            "actor": self._log_prob_limit(rollout, "rollout"),
            "ref": self._log_prob_limit(self._config.ref, "ref"),
            "teacher": self._log_prob_limit(self._config.ref, "ref"),
            "critic": self._values_limit(config.critic),
        }
        if rollout.uses_servers and self.device.type == "cuda":
            for learner in self.learners.values():  # a server asks at each waking for what it found free at its start
                learner.allocate_moments()
        self.actor_changes = 0  # unlike the count of steps, it never returns to an earlier value
        self._meter = UsageMeter(self.device, self.dtype)
        if seper:
            self._seper = SePer(config.reward_model.seper_config)
            if path := self._seper.config.model_path:
                self._other_generator = load_frozen(path, self.device, self.dtype)

    def offload(self) -> None:
        self._offloader.keep_only()

    def actor_weights(self) -> Weights:
        return whole_weights(self.learners["actor"].model.module, self.device)

    def actor_version(self) -> int:
        return self.learners["actor"].steps

    def compute_log_prob(self, rows: Sequence[Row]) -> list[Tensor]:
        self._offloader.keep_only("actor")
        return self.learners["actor"].model.predict(rows, self._scoring_limits["actor"], "log_probs")

    def compute_ref_log_prob(self, rows: Sequence[Row]) -> list[Tensor]:
        self._offloader.keep_only("actor" if self._reference is None else "ref")
        if self._reference is not None:
            return self._reference.predict(rows, self._scoring_limits["ref"], "log_probs")
        if not self._config.model.lora_rank:
            raise RuntimeError("this worker group was built without a reference model")
        actor = self.learners["actor"].model
        with lora.adapters_off(actor.module):
            return actor.predict(rows, self._scoring_limits["ref"], "log_probs")

    def compute_teacher_scores(self, rows: Sequence[Row], topk: int | None) -> list[Tensor]:
        if self._teacher is None:
            raise RuntimeError("this worker group was built without a teacher")
        self._offloader.keep_only("teacher")
        return self._teacher.score(rows, self._scoring_limits["teacher"], topk)

    def compute_values(self, rows: Sequence[Row]) -> list[Tensor]:
        self._offloader.keep_only("critic")
        return self.learners["critic"].model.predict(rows, self._scoring_limits["critic"], "values")

    def update(
        self, role: Role, rows: Sequence[Row], loss: Loss, lr: float, max_grad_norm: float = math.inf
    ) -> dict[str, float]:
        if role == "actor":
            self.actor_changes += 1
        self._offloader.keep_only(role, f"{role} optimizer")
        with self._meter.training(role, self.learners[role].model):
            return self.learners[role].update(rows, loss, lr, max_grad_norm)

    def compute_beliefs(self, probes: Sequence[Probe]) -> list[Belief]:
        config, actor = self._seper.config, self.learners["actor"].model
        if config.model_path:
            return measure_beliefs(self._seper, *self._other_generator, probes)
        if config.generator == "live" or self._reference is None:  # under LoRA, the actor's base is where it started
            weights = whole_weights(actor.module, self.device, adapters=config.generator == "live")
        elif self._mesh:
            weights = whole_weights(self._reference.module, self.device)
        else:
            self._offloader.keep_only("ref")
            return measure_beliefs(self._seper, self._reference.module, self._tokenizer, probes)
        module = frozen_model(self.skeletons["actor"], weights, self.dtype, keep_head=True)
        return measure_beliefs(self._seper, module, self._tokenizer, probes)

    def usage(self) -> Usage:
        self._trim_heap()
        return self._meter.read()

    def save_pretrained(self, role: Role, folder: Path) -> None:
        writes = sharding.rank() == 0
        weights = whole_weights(self.learners[role].model.module, self.device, originals=self._originals.get(role))
        if writes:
            save_model(self.skeletons[role], weights, folder)
            self._tokenizer.save(folder)
            make_portable(folder)
        else:
            for _ in weights:
                pass
        if role == "actor" and self._config.model.lora_rank:
            lora.save_adapters(
                self.learners[role].model.module, self.device, folder / ADAPTER_FOLDER if writes else None
            )

    def state_dict(self) -> dict[str, Any]:
        """The tensors are live, so that loading into them restores the workers."""
        return {role: learner.state_dict() for role, learner in self.learners.items()}

    def save_state(self, folder: Path) -> None:
        self._checkpoint(dcp.save, folder, self.roles)

    def load_state(self, folder: Path, roles: Sequence[Role]) -> None:
        self.actor_changes += 1
        self._checkpoint(dcp.load, folder, roles)

    def close(self) -> None:
        """It has started no process."""

    def _checkpoint(self, transfer: Callable[..., object], folder: Path, roles: Sequence[Role]) -> None:
        state = {role: self.learners[role].state_dict() for role in roles}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # one process is meant
            try:
                transfer(state, checkpoint_id=folder, no_dist=self._mesh is None)
            except dcp.CheckpointException as error:
                cause, _ = next(iter(error.failures.values()))
                raise cause if isinstance(cause, KeyboardInterrupt) else OSError(str(cause)) from None

    def _learner(self, role: Role, model: TokenModel, config: LearnerConfig, offload: OffloadConfig) -> Learner:
        sharding.place(model, self.device, self._frozen_dtype, self._mesh)
        section = "actor_rollout_ref.actor" if role == "actor" else role
        rows = self._rows(config.ppo_micro_batch_size, config.ppo_micro_batch_size_per_gpu, config.use_dynamic_bsz)
        limit = self._limit(config.ppo_max_token_len_per_gpu, rows, f"{section}.ppo_max_token_len_per_gpu")
        learner = Learner(model, config, limit)
        if offload.param_offload:
            self._offloader.add(role, partial(move_weights, model))
        if offload.optimizer_offload:
            self._offloader.add(f"{role} optimizer", learner.move_optimizer)
        return learner

    def _load_reference(self) -> Policy:
        module = load_policy(self._config.model.path, self._is_tuned).requires_grad_(False)
        if self.device.type == "cpu" and not self._mesh:
            module = frozen_model(
                self.skeletons["actor"], whole_weights(module, self.device), self.dtype, keep_head=True
            )
        reference = Policy(module, self.dtype, self._config.rollout.temperature, self.fast)
        sharding.place(reference, self.device, self.dtype, self._mesh)
        if self._config.ref.fsdp_config.param_offload:
            self._offloader.add("ref", partial(move_weights, reference))
        return reference

    def _log_prob_limit(self, config: LogProbConfig, section: str) -> PassLimit:
        sizes = config.log_prob_micro_batch_size, config.log_prob_micro_batch_size_per_gpu
        key = f"actor_rollout_ref.{section}.log_prob_max_token_len_per_gpu"
        return self._limit(
            config.log_prob_max_token_len_per_gpu, self._rows(*sizes, config.log_prob_use_dynamic_bsz), key
        )

    def _values_limit(self, config: CriticConfig) -> PassLimit:
        rows = self._rows(
            config.forward_micro_batch_size, config.forward_micro_batch_size_per_gpu, config.use_dynamic_bsz
        )
        return self._limit(config.forward_max_token_len_per_gpu, rows, "critic.forward_max_token_len_per_gpu")

    def _rows(self, over_all_ranks: int | None, per_rank: int | None, dynamic: bool) -> int | None:
        ranks = self._mesh.size() if self._mesh else 1
        return None if dynamic else per_rank or (over_all_ranks and math.ceil(over_all_ranks / ranks))

    def _limit(self, tokens: int | None, rows: int | None, key: str) -> PassLimit:
        return replace(pass_limit(tokens, rows, key, self.device), can_shrink=self._mesh is None)
