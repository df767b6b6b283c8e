"""Ray's worker processes. Each holds a shard of the learner, a part of the sampler pool, or both."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from verl.config import Budget, Config
from verl.console import say
from verl.errors import stalled
from verl.preflight.machine import joins_cluster, uses_gpus
from verl.workers.memory_fit import MemoryPlan
from verl.workers.ray_cluster import has_thread_count, start_workers
from verl.workers.ray_errors import explained
from verl.workers.rollout.servers import Placement, placements

_SECONDS_FOR_OTHERS_TO_FAIL = 3


class Ranks:
    def __init__(
        self, config: Config, budget: Budget, models: dict[str, bool] | None, for_rl: bool = False, others: int = 0
    ) -> None:
        """`models` says which the learner has beside the actor. With None, the workers only sample.

        `others` counts the workers of the run's other side, if its samplers are separate.
        """
        trainer, config = config.trainer, _with_absolute_paths(config)
        self.kind = "sampler" if others and models is None else "worker"
        self.timeout: float | None = None
        section = "actor_rollout_ref.rollout" if self.kind == "sampler" else "trainer"
        on_node = trainer.n_gpus_per_node + (0 if joins_cluster(trainer) else others)
        with ExitStack() as cleanup:
            self.workers = start_workers(trainer, cleanup, others, section)
            if joins_cluster(trainer):
                self._check_nodes(config, Path(trainer.default_local_dir).expanduser().resolve() if for_rl else None)
            places = self._results([worker.locate.remote() for worker in self.workers])
            # On the driver's node the ranks meet through a file, which opens no port.
            is_here = trainer.nnodes == 1 and places[0][0] == ray.util.get_node_ip_address()
            meeting_place = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "rendezvous"
            rendezvous = meeting_place.as_uri() if is_here else f"tcp://{places[0][0]}:{places[0][1]}"
            is_set = has_thread_count(trainer)
            config = replace(config, trainer=replace(trainer, device="cuda" if uses_gpus(trainer) else "cpu"))
            memories = self.each(
                "join", [(config, rank, rendezvous, is_set, on_node) for rank in range(trainer.workers)]
            )
            say(f"{'samplers' if self.kind == 'sampler' else 'devices'}: {trainer.workers} x {memories[0][0]}")
            if for_rl:
                config = MemoryPlan(config, budget, config.trainer.device).fitted(min(size for _, size in memories))
            self.placements = self._place_servers(config, [gpu for _, _, gpu in places])
            self.dtype = self.each("load", [(config, budget, place, models) for place in self.placements])[0]
            self._cleanup = cleanup.pop_all()
        self.has_stopped = False
        if self.kind == "sampler":  # Its calls are short, unlike a learner's.
            self.timeout = config.actor_rollout_ref.rollout.timeout

    def close(self) -> None:
        if not self.has_stopped:
            self.has_stopped = True
            with suppress(RayError):  # a worker that is still busy is killed below, and its servers end with it
                ray.get([worker.close.remote() for worker in self.workers], timeout=10)
        self._cleanup.close()

    def _place_servers(self, config: Config, gpus: Sequence[str | None]) -> list[Placement]:
        """The servers of a node share one copy of the weights."""
        rollout, per_node = config.actor_rollout_ref.rollout, config.trainer.n_gpus_per_node
        chosen = placements(rollout, gpus)
        for first in range(0, len(chosen), per_node):
            if rollout.uses_servers and chosen[first].samples:
                (folder,) = self._results([self.workers[first].make_weights_folder.remote(config)])
                for rank in range(first, first + per_node):
                    chosen[rank] = replace(chosen[rank], folder=folder, writer=rank - first, writers=per_node)
        return chosen

    def _check_nodes(self, config: Config, run_folder: Path | None) -> None:
        with ExitStack() as cleanup:
            marker = None
            if run_folder:
                run_folder.mkdir(parents=True, exist_ok=True)
                marker = Path(cleanup.enter_context(tempfile.NamedTemporaryFile(dir=run_folder, prefix=".")).name)
            self.each("check_node", [(config, marker)] * len(self.workers))

    def each(self, method: str, arguments: Sequence[Sequence[Any]] | None = None) -> list[Any]:
        pairs = zip(self.workers, arguments or [()] * len(self.workers), strict=True)
        return self._results([getattr(worker, method).remote(*own) for worker, own in pairs])

    def _results(self, replies: list[Any]) -> list[Any]:
        """A failure is raised as it arrives: the other ranks would wait in a collective for ever."""
        pending = replies
        try:
            while pending:
                ready, pending = ray.wait(pending, timeout=self.timeout)
                if not ready:
                    self.has_stopped = True
                    raise stalled(f"{self.kind} {replies.index(pending[0])} has not answered", self.timeout or 0)
                ray.get(ready)
        except RayError:
            self.has_stopped = True
            ready, _ = ray.wait(replies, num_returns=len(replies), timeout=_SECONDS_FOR_OTHERS_TO_FAIL)
            errors = [(replies.index(reply), error) for reply in ready if (error := _error_of(reply))]
            # The ranks that only lost a peer report a RuntimeError, which is not the cause.
            rank, cause = min(errors, key=lambda each: isinstance(getattr(each[1], "cause", None), RuntimeError))
            raise explained(cause, f"{self.kind} {rank}") from None
        return list(ray.get(replies))


def _error_of(reply: Any) -> RayError | None:
    try:
        ray.get(reply)
    except RayError as error:
        return error
    return None


def _with_absolute_paths(config: Config) -> Config:
    """A cluster's workers have a working folder of their own."""

    def resolved(path: Any) -> Any:
        return str(Path(path).expanduser().resolve()) if path and Path(path).expanduser().exists() else path

    def absolute(model: Any) -> Any:
        return replace(model, path=resolved(model.path))

    policy = config.actor_rollout_ref
    critic = config.critic
    seper = config.reward_model.seper_config
    seper = replace(seper, model_path=resolved(seper.model_path), entailment_model=resolved(seper.entailment_model))
    teachers = config.distillation.teacher_models
    teacher = replace(teachers.teacher_model, model_path=resolved(teachers.teacher_model.model_path))
    return replace(
        config,
        distillation=replace(config.distillation, teacher_models=replace(teachers, teacher_model=teacher)),
        actor_rollout_ref=replace(policy, model=absolute(policy.model)),
        critic=replace(critic, model=absolute(critic.model)) if config.uses_critic else critic,
        reward_model=replace(config.reward_model, seper_config=seper),
    )
