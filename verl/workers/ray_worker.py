"""What runs in each of Ray's worker processes."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from verl.config import Budget, Config
from verl.engine import Completion, Engine, Request
from verl.utils.tokenizer import Tokenizer
from verl.workers.models import choose_device
from verl.workers.out_of_memory import explaining_out_of_memory
from verl.workers.rollout.servers import Placement
from verl.workers.worker_group import WorkerGroup

_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # rank 0 may write a large model while the others wait


class RayWorker:
    """Its methods run on one event loop, so turns that arrive between two forward passes join the next."""

    _engine: Engine

    async def locate(self) -> tuple[str, int, str | None]:
        """This node's address, a free port on it, and this worker's GPU."""
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as free:
            return address, free.getsockname()[1], next(map(str, ray.get_gpu_ids()), None)

    async def join(self, config: Config, rank: int, rendezvous: str, threads: int) -> None:
        torch.set_num_threads(threads)
        if rendezvous.startswith("file:") and "lo" in dict(socket.if_nameindex()).values():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        self._device = choose_device(config.trainer.device)
        backend = "cpu:gloo,cuda:nccl" if self._device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, _COLLECTIVE_TIMEOUT, config.trainer.workers, rank)

    async def load(self, config: Config, budget: Budget, placement: Placement, roles: dict[str, bool]) -> torch.dtype:
        tokenizer = Tokenizer.load(config.actor_rollout_ref.model.path)
        mesh = init_device_mesh(self._device.type, (dist.get_world_size(),))
        self._group = WorkerGroup(config, budget, tokenizer, mesh=mesh, placement=placement, **roles)
        self._sampling = ExitStack()
        return self._group.dtype

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with explaining_out_of_memory():
            return function(self._group, *arguments)

    async def start_sampling(self) -> None:
        self._engine = self._sampling.enter_context(self._group.sampling())

    async def generate(self, request: Request) -> Completion:
        return await self._engine.generate(request)

    async def stop_sampling(self) -> None:
        self._sampling.close()
