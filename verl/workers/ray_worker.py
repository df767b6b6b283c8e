"""What runs in each of Ray's worker processes."""

import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from verl.config import Budget, Config
from verl.data.tokenizer import Tokenizer
from verl.engine import Completion, Engine, Interruptible, Paced, Request
from verl.errors import UserError, WorkerFailure
from verl.models.loading import choose_device
from verl.models.out_of_memory import explaining_out_of_memory
from verl.preflight.gpu_software import check_gpu_software
from verl.preflight.machine import describe_engine, uses_gpus
from verl.workers.actor_rollout import LocalActorRollout
from verl.workers.memory_fit import device_memory
from verl.workers.ray_turns import Turns
from verl.workers.rollout.pool import InferencePool, SamplerPool
from verl.workers.rollout.servers import Placement, weights_folder
from verl.workers.worker_group import WorkerGroup

_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # rank 0 may write a large model while the others wait


class RayWorker:
    """Its methods run on one event loop, so turns that arrive during a forward pass join the next."""

    _engine: Engine
    _pool: SamplerPool
    _fetched: tuple[dict[str, torch.Tensor], int] | None = None

    async def locate(self) -> tuple[str, int, str | None]:
        """This node's address, a free port on it, and this worker's GPU."""
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as free:
            return address, free.getsockname()[1], next(map(str, ray.get_gpu_ids()), None)

    async def check_node(self, config: Config, marker: Path | None) -> None:
        rollout = config.actor_rollout_ref.rollout
        if uses_gpus(config.trainer):
            check_gpu_software(config)
        if rollout.uses_servers and not rollout.urls:
            describe_engine(rollout)
        if marker and not marker.exists():
            raise UserError(
                f"the node {socket.gethostname()} does not see {marker.parent}, so checkpoints would be incomplete: "
                "set trainer.default_local_dir to a folder that all nodes share"
            )

    async def join(
        self, config: Config, rank: int, rendezvous: str, has_thread_count: bool, on_node: int
    ) -> tuple[str, float]:
        """Returns the device's name, and its bytes of memory. `on_node` workers share the node's."""
        # Ray sets the variable to 1 where nobody else has, so any other number is the user's too.
        if not has_thread_count and os.environ.get("OMP_NUM_THREADS", "1") == "1":
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            torch.set_num_threads(max(1, cores // on_node))
        # Left to itself, gloo looks up the host's name, which can ask a name server.
        if rendezvous.startswith(("file:", "tcp://127.")) and "lo" in dict(socket.if_nameindex()).values():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        self._device = choose_device(config.trainer.device)
        backend = "cpu:gloo,cuda:nccl" if self._device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, _COLLECTIVE_TIMEOUT, config.trainer.workers, rank)
        name = (
            torch.cuda.get_device_name() if self._device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
        )
        return name, device_memory(self._device, on_node)

    async def make_weights_folder(self, config: Config) -> Path:
        self._weights_folder = weights_folder(config)
        return Path(self._weights_folder.name)

    async def load(
        self, config: Config, budget: Budget, placement: Placement, models: dict[str, bool] | None
    ) -> torch.dtype:
        """With no `models`, the worker only samples."""
        tokenizer = Tokenizer.load(config.actor_rollout_ref.model.path, config.data.apply_chat_template_kwargs)
        self._sampling = ExitStack()
        self._uses_servers = config.actor_rollout_ref.rollout.uses_servers
        if models is None:
            self._pool = pool = InferencePool(config, budget, tokenizer, placement)
            return pool.dtype
        size = dist.get_world_size()
        mesh = init_device_mesh(self._device.type, (size,)) if size > 1 else None
        self._published_changes: int | None = None
        self._group = WorkerGroup(config, budget, tokenizer, mesh=mesh, **models)
        self._actor_rollout = LocalActorRollout(self._group, config, tokenizer, placement)
        self._pool = self._actor_rollout.pool
        return self._group.dtype

    async def send_weights(self) -> None:
        with explaining_out_of_memory():
            self._actor_rollout.send_weights()

    async def publish_weights(self) -> tuple[dict[str, Any], int] | None:
        """References into Ray's object store from the first rank, and the version. None if nothing has changed."""
        group, references = self._group, {}
        if self._published_changes == group.actor_changes:
            return None
        self._published_changes = group.actor_changes
        with explaining_out_of_memory():
            for name, weight in group.actor_weights():
                if dist.get_rank() == 0:
                    # A server may rescale a norm's weights, which must not be rounded twice.
                    sent = weight.to(group.dtype) if weight.dim() > 1 else weight
                    references[name] = ray.put(sent.to("cpu", copy=True))
        return references, group.actor_version()

    async def fetch_weights(self, references: dict[str, Any], version: int) -> None:
        """Into the host's memory, while sampling goes on."""
        self._fetched = {name: await reference for name, reference in references.items()}, version

    async def load_fetched_weights(self) -> None:
        """Servers keep theirs. The native engine loads again, and so starts from an empty cache, as it does in sync."""
        assert isinstance(self._pool, InferencePool)
        if self._fetched:
            weights, version = self._fetched
            with explaining_out_of_memory():
                self._pool.load_weights(weights.items(), version)
            self._fetched = None if self._uses_servers else self._fetched

    async def close(self) -> None:
        self._pool.close()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with explaining_out_of_memory():
            return function(self._group, *arguments)

    async def call_off_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run work that has an event loop of its own. This one waits, so that no two calls overlap."""
        with ThreadPoolExecutor(1) as pool, explaining_out_of_memory():
            return pool.submit(function, self._group, *arguments).result()

    async def pace(self, method: str, argument: Any) -> None:
        if isinstance(self._engine, Paced):
            await getattr(self._engine, method)(argument)

    async def interrupt(self) -> None:
        if isinstance(self._engine, Interruptible):
            await self._engine.interrupt()

    async def start_sampling(self) -> None:
        self._engine = self._sampling.enter_context(self._pool.sampling())
        self._turns = Turns(self._engine)

    async def exchange(self, requests: dict[int, Request]) -> dict[int, Completion]:
        return await self._turns.exchange(requests)

    async def stop_sampling(self, failed: bool) -> None:
        """After a failure on the driver, turns that nobody waits for are still running."""
        await self._turns.cancel()
        with suppress(WorkerFailure) if failed else nullcontext():
            self._sampling.close()
