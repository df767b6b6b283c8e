"""The sampler pool over several devices, alone or beside the learner."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from verl.engine import Engine, Replicas
from verl.errors import WorkerFailure
from verl.workers.actor_rollout import ActorRollout
from verl.workers.ray_group import RayWorkerGroup
from verl.workers.ray_ranks import Ranks
from verl.workers.ray_turns import RemoteEngine


class RaySamplerPool:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.dtype = ranks.dtype

    @contextmanager
    def sampling(self) -> Iterator[Engine]:
        ranks = self._ranks
        ranks.each("start_sampling")
        samplers = [rank for rank, placement in enumerate(ranks.placements) if placement.samples]
        try:
            yield Replicas(
                [RemoteEngine(ranks.workers[rank], f"{ranks.kind} {rank}", ranks.timeout) for rank in samplers]
            )
        except WorkerFailure:
            ranks.has_stopped = True
            raise
        except (Exception, KeyboardInterrupt):
            ranks.each("stop_sampling", [(True,)] * len(ranks.workers))
            raise
        ranks.each("stop_sampling", [(False,)] * len(ranks.workers))

    def close(self) -> None:
        self._ranks.close()


class RayActorRollout(ActorRollout):
    """The two share their processes, so no weight passes through the driver."""

    def __init__(self, ranks: Ranks, workers: RayWorkerGroup) -> None:
        self._ranks = ranks
        self.workers = workers
        self.pool = RaySamplerPool(ranks)

    def send_weights(self) -> None:
        """All ranks finish before any samples, since a node's servers read what its first rank writes."""
        self._ranks.each("send_weights")


class SeparateActorRollout(ActorRollout):
    """The pool has devices of its own, and weights reach it through Ray's object store."""

    def __init__(self, learners: Ranks, workers: RayWorkerGroup, samplers: Ranks) -> None:
        self._learners, self._samplers = learners, samplers
        self.workers = workers
        self.pool = RaySamplerPool(samplers)

    def send_weights(self) -> None:
        """The pool samples on until the new weights have arrived."""
        if published := self._learners.each("publish_weights")[0]:
            self._samplers.each("fetch_weights", [published] * len(self._samplers.workers))
            if self.reclaim:
                self.reclaim()

    def sampling(self) -> AbstractContextManager[Engine]:
        self.send_weights()
        if self.reclaim:
            self.reclaim()
        self._samplers.each("load_fetched_weights")
        return self.pool.sampling()
