"""The worker group owns a run's models and its engine. This one holds them in the driver's process."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from verl.config import Budget, Config
from verl.config.schema import CriticConfig, LearnerConfig, LogProbConfig
from verl.engine import Engine
from verl.protocol import DataProto
from verl.utils.tokenizer import Tokenizer
from verl.workers.cpu_tuning import can_prepack, keep_freed_memory
from verl.workers.learner import Learner, Loss
from verl.workers.models import choose_device, choose_dtype, frozen_copy, load_critic, load_policy
from verl.workers.packing import PassLimit, pass_limit
from verl.workers.rollout.kv_cache import cache_capacity
from verl.workers.rollout.native import NativeEngine
from verl.workers.rollout.single_turn import sample_single_turns
from verl.workers.token_models import Critic, Policy, Row

Role = Literal["actor", "critic"]

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}


class WorkerGroup:
    def __init__(
        self, config: Config, budget: Budget, tokenizer: Tokenizer, *, reference: bool = False, critic: bool = False
    ) -> None:
        self._config, self._budget, self._tokenizer = config.actor_rollout_ref, budget, tokenizer
        model, temperature = self._config.model, self._config.rollout.temperature
        self.device = choose_device(config.trainer.device)
        self.dtype = choose_dtype(model.dtype, self.device)
        if self.device.type == "cpu":
            keep_freed_memory()

        actor = Policy(load_policy(model.path, self.device), self.dtype, temperature)
        self.learners: dict[Role, Learner] = {
            "actor": self._learner(
                actor, self._config.actor, "actor_rollout_ref.actor", model.enable_gradient_checkpointing
            )
        }
        if critic:
            values = Critic(load_critic(config.critic.model.path, self.device), self.dtype)
            self.learners["critic"] = self._learner(
                values, config.critic, "critic", config.critic.model.enable_gradient_checkpointing
            )
        self._reference = None
        if reference:
            self._reference = Policy(frozen_copy(actor.module, self.dtype, keep_head=True), self.dtype, temperature)
        self._scoring_limits = {
            "actor": self._log_prob_limit(self._config.rollout, "rollout"),
            "ref": self._log_prob_limit(self._config.ref, "ref"),
            "critic": self._values_limit(config.critic),
        }

    @contextmanager
    def sampling(self) -> Iterator[Engine]:
        """An engine on the present weights. Its cache ends with the block, so nothing stale outlives an update."""
        rollout, module = self._config.rollout, self.learners["actor"].model.module
        if self.dtype != module.dtype or can_prepack(self.device, self.dtype):
            module = frozen_copy(module, self.dtype)
        capacity = rollout.kv_cache_tokens or cache_capacity(module, rollout.gpu_memory_utilization)
        engine = NativeEngine(
            module,
            self._tokenizer,
            cache_tokens=max(capacity, self._budget.episode.tokens),
            max_sequences=rollout.max_num_seqs,
            prefill_tokens=rollout.max_num_batched_tokens or _PREFILL_TOKENS[self.device.type],
        )
        try:
            yield engine
        finally:
            engine.close()

    def generate_sequences(self, prompts: DataProto) -> DataProto:
        """One turn for each prompt, and no tools."""
        with self.sampling() as engine:
            asyncio.run(sample_single_turns(engine, prompts, self._budget))
        return prompts

    def compute_log_prob(self, rows: Sequence[Row]) -> list[Tensor]:
        return self.learners["actor"].model.predict(rows, self._scoring_limits["actor"], "log_probs")

    def compute_ref_log_prob(self, rows: Sequence[Row]) -> list[Tensor]:
        if self._reference is None:
            raise RuntimeError("this worker group was built without a reference model")
        return self._reference.predict(rows, self._scoring_limits["ref"], "log_probs")

    def compute_values(self, rows: Sequence[Row]) -> list[Tensor]:
        return self.learners["critic"].model.predict(rows, self._scoring_limits["critic"], "values")

    def update(self, role: Role, rows: Sequence[Row], loss: Loss, lr: float) -> dict[str, float]:
        return self.learners[role].update(rows, loss, lr)

    def save_pretrained(self, role: Role, folder: Path) -> None:
        self.learners[role].model.module.save_pretrained(folder)
        self._tokenizer.save(folder)

    def state_dict(self) -> dict[str, Any]:
        return {role: learner.state_dict() for role, learner in self.learners.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for role, learner in self.learners.items():
            learner.load_state_dict(state[role])

    def _learner(self, model: Policy | Critic, config: LearnerConfig, section: str, recompute: bool) -> Learner:
        rows = None if config.use_dynamic_bsz else config.ppo_micro_batch_size
        limit = self._limit(config.ppo_max_token_len_per_gpu, rows, f"{section}.ppo_max_token_len_per_gpu")
        return Learner(model, config, limit, recompute)

    def _log_prob_limit(self, config: LogProbConfig, section: str) -> PassLimit:
        rows = None if config.log_prob_use_dynamic_bsz else config.log_prob_micro_batch_size
        key = f"actor_rollout_ref.{section}.log_prob_max_token_len_per_gpu"
        return self._limit(config.log_prob_max_token_len_per_gpu, rows, key)

    def _values_limit(self, config: CriticConfig) -> PassLimit:
        rows = None if config.use_dynamic_bsz else config.forward_micro_batch_size
        return self._limit(config.forward_max_token_len_per_gpu, rows, "critic.forward_max_token_len_per_gpu")

    def _limit(self, tokens: int | None, rows: int | None, key: str) -> PassLimit:
        return pass_limit(tokens, rows, key, self.device)
