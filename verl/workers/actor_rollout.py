"""The learner and the sampler pool side by side. Neither knows the other, and weights pass between them only here."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial

from verl.config import Config
from verl.data.tokenizer import Tokenizer
from verl.engine import Engine
from verl.protocol import DataProto
from verl.workers.interface import Workers
from verl.workers.rollout.pool import Sampler, SamplerPool, make_sampler
from verl.workers.rollout.servers import Placement
from verl.workers.rollout.single_turn import QUEUE, run_episodes, single_turn_episode
from verl.workers.worker_group import WorkerGroup


class ActorRollout(ABC):
    workers: Workers
    pool: SamplerPool
    reclaim: Callable[[], None] | None = None  # takes the engine back from one who keeps it between steps

    @abstractmethod
    def send_weights(self) -> None:
        """Give the pool the actor's weights and their version, unless it has them."""

    def sampling(self) -> AbstractContextManager[Engine]:
        """An engine on the present weights. Nothing is cached from earlier ones."""
        self.send_weights()
        return self.pool.sampling()

    def generate_sequences(self, prompts: DataProto) -> DataProto:
        """One turn for each prompt, and no tools."""
        run_episode = partial(single_turn_episode, budget=self.workers.budget)
        if queue := prompts.meta_info.get(QUEUE):
            finished: DataProto = queue(prompts, run_episode)
            return finished
        with self.sampling() as engine:
            asyncio.run(run_episodes(engine, prompts, run_episode))
        return prompts

    def close(self) -> None:
        with closing(self.workers):
            self.pool.close()


class LocalActorRollout(ActorRollout):
    """The two take turns on this process's device."""

    workers: WorkerGroup
    pool: Sampler

    def __init__(
        self, workers: WorkerGroup, config: Config, tokenizer: Tokenizer, placement: Placement | None = None
    ) -> None:
        self.workers = workers
        self.pool = make_sampler(config, workers.budget, tokenizer, workers.skeletons["actor"], placement, workers.fast)
        self._sent_changes = 0

    def send_weights(self) -> None:
        workers = self.workers
        workers.offload()
        if self.pool.version is None or self._sent_changes != workers.actor_changes:
            self.pool.load_weights(workers.actor_weights(), workers.actor_version())
            self._sent_changes = workers.actor_changes
