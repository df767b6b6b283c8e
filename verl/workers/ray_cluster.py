"""Starting or joining Ray, and placing one worker on each device."""

import logging
import os
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from retrieval.files import UserError
from verl.config.schema import TrainerConfig
from verl.utils.machine import joins_cluster, uses_gpus
from verl.workers.ray_worker import RayWorker

_PLACEMENT_SECONDS = 120
_CONCURRENT_TURNS = 100_000
_LOCAL_OBJECT_STORE_BYTES = 2 * 10**9  # rows and log-probabilities are small; Ray's default is 30% of all memory


def start_workers(trainer: TrainerConfig, cleanup: ExitStack) -> list[Any]:
    """In rank order, a node at a time. `cleanup` ends them, and Ray too if it was started here."""
    if not ray.is_initialized():
        _connect(trainer)
        cleanup.callback(ray.shutdown)
    each = {"CPU": 1, "GPU": 1} if uses_gpus(trainer) else {"CPU": 1}
    per_node = dict.fromkeys(each, trainer.n_gpus_per_node)
    _require_nodes(trainer, "GPU" if "GPU" in each else "CPU")
    group = placement_group([dict(per_node) for _ in range(trainer.nnodes)], strategy="STRICT_SPREAD")
    cleanup.callback(remove_placement_group, group)
    if not group.wait(_PLACEMENT_SECONDS):
        raise UserError(f"Ray found no free {per_node} on {trainer.nnodes} nodes: see `ray status` for what holds them")
    workers: list[Any] = [
        ray.remote(RayWorker)
        .options(
            num_cpus=1,
            num_gpus=each.get("GPU", 0),
            max_concurrency=_CONCURRENT_TURNS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank // trainer.n_gpus_per_node),
        )
        .remote()
        for rank in range(trainer.workers)
    ]
    for worker in workers:
        cleanup.callback(ray.kill, worker)
    return workers


def _connect(trainer: TrainerConfig) -> None:
    if joins_cluster(trainer):
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.WARNING)
        except ConnectionError:
            raise UserError(
                "no Ray cluster answers: run `ray start` on each node and set RAY_ADDRESS, or use trainer.nnodes=1"
            ) from None
        return
    try:
        ray.init(
            "local",
            num_cpus=trainer.n_gpus_per_node,
            object_store_memory=_LOCAL_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    except OSError as error:
        raise UserError(f"Ray cannot start ({error}): set RAY_TMPDIR to a short path with free space") from None


def _require_nodes(trainer: TrainerConfig, resource: str) -> None:
    counts = sorted((int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]), reverse=True)
    if sum(count >= trainer.n_gpus_per_node for count in counts) >= trainer.nnodes:
        return
    usable = [count for count in counts if count][: trainer.nnodes]
    remedy = "trainer.device=cpu"
    if usable:
        remedy = f"trainer.nnodes={len(usable)} trainer.n_gpus_per_node={min(usable[-1], trainer.n_gpus_per_node)}"
    raise UserError(f"the Ray cluster's nodes have {counts} {resource}s, too few for this run: set {remedy}")
