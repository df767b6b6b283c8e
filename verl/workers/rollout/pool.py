"""The sampler pool, which alone owns engines and knows no learner: it is sent weights, and lends out an engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from verl.config import Budget, Config
from verl.config.rollout_schema import RolloutConfig
from verl.data.tokenizer import Tokenizer
from verl.engine import Engine, EngineOwner
from verl.models.fast_paths import NO_FAST_PATHS, FastPaths
from verl.models.loading import Model, choose_device, choose_dtype, load_policy, takes_tuned_path, using_kernels
from verl.models.weights import Weights, frozen_model, skeleton_of, whole_weights
from verl.workers.fast_path_check import choose_fast_paths
from verl.workers.rollout.kv_cache import cache_capacity
from verl.workers.rollout.native import NativeEngine
from verl.workers.rollout.servers import Placement, Servers


class SamplerPool(EngineOwner, Protocol):
    def close(self) -> None:
        """End every process that the pool started."""


class NativeSampler:
    """Beside a learner its engine sleeps after each batch, since the update needs the memory."""

    def __init__(
        self,
        rollout: RolloutConfig,
        budget: Budget,
        tokenizer: Tokenizer,
        skeleton: Model,
        dtype: torch.dtype,
        fast: FastPaths,
    ) -> None:
        self._rollout = rollout
        self._budget = budget
        self._skeleton, self._dtype = skeleton, dtype
        self.engine = NativeEngine(
            tokenizer, max_sequences=rollout.max_num_seqs, prefill_tokens=rollout.max_num_batched_tokens, fast=fast
        )
        self.version: int | None = None  # None while it needs weights

    def load_weights(self, weights: Weights, version: int) -> None:
        rollout = self._rollout
        module = frozen_model(self._skeleton, weights, self._dtype)
        capacity = rollout.kv_cache_tokens or cache_capacity(module, rollout.gpu_memory_utilization)
        self.engine.load_weights(module, max(capacity, self._budget.episode.tokens), version)
        self.version = version

    @contextmanager
    def sampling(self) -> Iterator[Engine]:
        try:
            yield self.engine
        finally:
            self.close()

    def close(self) -> None:
        if self.version is not None:
            self.version = None
            self.engine.sleep()


Sampler = NativeSampler | Servers  # the pool of one process


def make_sampler(
    config: Config, budget: Budget, tokenizer: Tokenizer, skeleton: Model, placement: Placement | None, fast: FastPaths
) -> Sampler:
    rollout = config.actor_rollout_ref.rollout
    device = choose_device(config.trainer.device)
    dtype = choose_dtype(config.actor_rollout_ref.model.dtype, device)
    if rollout.uses_servers:
        return Servers(config, budget, tokenizer, skeleton, device, dtype, placement or Placement())
    return NativeSampler(rollout, budget, tokenizer, skeleton, dtype, fast)


class InferencePool:
    """A pool with no learner. It starts from the model's files, and changes torch's settings only while it samples."""

    def __init__(
        self, config: Config, budget: Budget, tokenizer: Tokenizer, placement: Placement | None = None
    ) -> None:
        model = config.actor_rollout_ref.model
        self._device = device = choose_device(config.trainer.device)
        self.dtype = choose_dtype(model.dtype, device)
        self._is_deterministic = config.is_deterministic(device.type)
        is_tuned = takes_tuned_path(model.path, model.tuned, budget.episode.tokens)
        with using_kernels(self._is_deterministic):
            fast = choose_fast_paths(config, device, self.dtype, learns=False) if is_tuned else NO_FAST_PATHS
        module = load_policy(model.path, is_tuned)
        self._sampler = make_sampler(config, budget, tokenizer, skeleton_of(module, device), placement, fast)
        self._sampler.load_weights(whole_weights(module, device), version=0)

    def load_weights(self, weights: Weights, version: int) -> None:
        if isinstance(self._sampler, NativeSampler):
            self._sampler.close()  # or the device would hold two models and two caches
        self._sampler.load_weights(((name, weight.to(self._device)) for name, weight in weights), version)

    @contextmanager
    def sampling(self) -> Iterator[Engine]:
        with using_kernels(self._is_deterministic):
            if isinstance(self._sampler, NativeSampler):
                yield self._sampler.engine
            else:
                with self._sampler.sampling() as engine:
                    yield engine

    def close(self) -> None:
        self._sampler.close()
