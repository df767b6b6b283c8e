"""Starting or joining Ray, and placing one worker on each device."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl.config.trainer_schema import TrainerConfig
from verl.errors import UserError
from verl.preflight.machine import joins_cluster, uses_gpus
from verl.workers.ray_worker import RayWorker

_PLACEMENT_SECONDS = 120
_CONCURRENT_TURNS = 100_000
_LOCAL_OBJECT_STORE_BYTES = 2 * 10**9  # rows and log-probabilities are small; Ray's default is 30% of all memory


def start_workers(trainer: TrainerConfig, cleanup: ExitStack, others: int = 0, section: str = "trainer") -> list[Any]:
    """Start the workers in rank order, a node at a time. `cleanup` ends them, and Ray too if it was started here.

    A Ray that is started here has room for `others` more. The user has asked for them in `section`.
    """
    if not ray.is_initialized():
        _connect(trainer, others)
        cleanup.callback(ray.shutdown)
    each = {"CPU": 1, "GPU": 1} if uses_gpus(trainer) else {"CPU": 1}
    per_node = dict.fromkeys(each, trainer.n_gpus_per_node)
    _require_nodes(trainer, "GPU" if "GPU" in each else "CPU", section)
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


def has_thread_count(trainer: TrainerConfig) -> bool:
    """Whether the user gave this run's workers OMP_NUM_THREADS. In a submitted job, the driver's own is Ray's."""
    given = ray.get_runtime_context().runtime_env.get("env_vars", {}) if joins_cluster(trainer) else os.environ
    return "OMP_NUM_THREADS" in given


@contextmanager
def on_loopback() -> Iterator[None]:
    """Nodes started inside take 127.0.0.1 as their address. Otherwise Ray finds one by a route to a public server."""
    # Ray's processes read the variable as they import Ray, which this one has already done.
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _connect(trainer: TrainerConfig, others: int) -> None:
    if joins_cluster(trainer):
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.WARNING)
        except ConnectionError:
            raise UserError(
                "no Ray cluster answers: run `ray start` on each node and set RAY_ADDRESS, or use trainer.nnodes=1"
            ) from None
        return
    if "RAY_AUTH_TOKEN_PATH" not in os.environ and not os.path.exists(os.path.expanduser("~/.ray/auth_token")):
        # Ray would write a token into the home folder. The variable stays set, as Ray caches the first token it reads.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    try:
        # Without a dashboard, Ray's API server runs only the usage module. That asks cloud metadata addresses even
        # with statistics off, and no setting stops it, so the server is not started.
        with on_loopback(), patch("ray._private.node.Node.start_api_server"):
            ray.init(
                "local",
                num_cpus=trainer.n_gpus_per_node + others,
                object_store_memory=None if others else _LOCAL_OBJECT_STORE_BYTES,  # Weights pass through it.
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
    except OSError as error:
        raise UserError(f"Ray cannot start ({error}): set RAY_TMPDIR to a short path with free space") from None


def _require_nodes(trainer: TrainerConfig, resource: str, section: str) -> None:
    counts = sorted((int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]), reverse=True)
    if sum(count >= trainer.n_gpus_per_node for count in counts) >= trainer.nnodes:
        return
    usable = [count for count in counts if count][: trainer.nnodes]
    remedy = "trainer.device=cpu"
    if usable:
        remedy = f"{section}.nnodes={len(usable)} {section}.n_gpus_per_node={min(usable[-1], trainer.n_gpus_per_node)}"
    raise UserError(f"the Ray cluster's nodes have {counts} {resource}s, too few for this run: set {remedy}")
