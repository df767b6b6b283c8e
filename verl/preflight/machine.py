"""Whether this machine has what a configuration asks for: devices, packages, an engine and disk space. No torch."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx

from retrieval.client import is_this_machine, redact_url
from retrieval.files import nearest_existing
from verl.config import Config
from verl.config.devices import visible_gpus
from verl.config.rollout_schema import RolloutConfig
from verl.config.trainer_schema import TrainerConfig
from verl.console import say
from verl.errors import UserError, require_package
from verl.preflight.gpu_software import check_gpu_software

_ROLLOUT = "actor_rollout_ref.rollout"
_COLOCATE = "trainer.v1.trainer_mode=colocate_async"
_VLLM_STOP_STRINGS = 4  # the most that it takes by default
_RAY_FULL_SHARE, _RAY_MIN_BYTES = 0.95, 2 * 10**9  # past this share, Ray refuses to spill objects
_PRINT_VERSION = """
import importlib.metadata, importlib.util, sys
assert importlib.util.find_spec(sys.argv[1])
print(next((each.version for each in importlib.metadata.distributions() if each.name.startswith(sys.argv[1])), "?"))
"""


def joins_cluster(trainer: TrainerConfig) -> bool:
    return trainer.nnodes > 1 or (trainer.uses_ray and "RAY_ADDRESS" in os.environ)


def uses_gpus(trainer: TrainerConfig) -> bool:
    """Several workers mean GPUs, unless the CPU is named: the driver's own node may have none."""
    if trainer.device != "auto":
        return trainer.device == "cuda"
    return trainer.workers > 1 or joins_cluster(trainer) or visible_gpus() > 0


def sampler_devices(config: Config) -> TrainerConfig:
    """Where separate samplers run. Servers that are already running need only one process that feeds them."""
    trainer, rollout = config.trainer, config.actor_rollout_ref.rollout
    if rollout.urls:
        return replace(trainer, nnodes=1, n_gpus_per_node=1, device="cpu")
    own = replace(trainer, nnodes=rollout.nnodes or 1, n_gpus_per_node=rollout.n_gpus_per_node)
    return replace(own, device="cuda" if uses_gpus(trainer) else "cpu")


def check_machine(config: Config) -> None:
    trainer, rollout = config.trainer, config.actor_rollout_ref.rollout
    sampling = sampler_devices(config) if trainer.v1.has_separate_samplers else trainer
    if trainer.v1.has_separate_samplers and not joins_cluster(trainer):
        _check_room_for_samplers(trainer, sampling)
    if uses_gpus(trainer) and not joins_cluster(trainer) and (gpus := visible_gpus()) < trainer.n_gpus_per_node:
        remedy = f"trainer.n_gpus_per_node={gpus}" if gpus else "trainer.n_gpus_per_node=1 trainer.device=cpu"
        raise UserError(f"the run asks for {trainer.n_gpus_per_node} GPUs and this machine has {gpus}: set {remedy}")
    if uses_gpus(trainer) and not joins_cluster(trainer):
        check_gpu_software(config)
    if trainer.workers > 1:
        require_package("ray", "more than one worker", alternative="set trainer.n_gpus_per_node=1")
    if trainer.uses_ray:
        require_package("ray", "separate_async", alternative=f"set {_COLOCATE}")
        _warn_of_full_ray_folder()
    if config.actor_rollout_ref.model.lora_rank:
        require_package("peft", "LoRA", alternative="set actor_rollout_ref.model.lora_rank=0")
    if rollout.uses_servers:
        size = rollout.tensor_model_parallel_size
        if not rollout.urls and sampling.n_gpus_per_node % size:
            key = "trainer" if sampling is trainer else _ROLLOUT
            raise UserError(
                f"a server of {size} devices does not divide {key}.n_gpus_per_node={sampling.n_gpus_per_node}: "
                f"set {_ROLLOUT}.tensor_model_parallel_size=1"
            )
        if rollout.urls or not joins_cluster(trainer):
            describe_engine(rollout)


def _check_room_for_samplers(trainer: TrainerConfig, sampling: TrainerConfig) -> None:
    if sampling.nnodes > 1:
        raise UserError(f"{_ROLLOUT}.nnodes={sampling.nnodes} needs a cluster: run `ray start`, and set RAY_ADDRESS")
    if uses_gpus(sampling) and (gpus := visible_gpus()) < trainer.workers + sampling.workers:
        split = f"trainer.n_gpus_per_node={gpus // 2} {_ROLLOUT}.n_gpus_per_node={gpus - gpus // 2}"
        remedy = {0: "trainer.device=cpu", 1: _COLOCATE}.get(gpus, split)
        raise UserError(
            f"separate_async asks for {trainer.workers} GPUs that train and {sampling.workers} that sample, and this "
            f"machine has {gpus}: set {remedy}, or set RAY_ADDRESS to use a cluster"
        )


def describe_engine(rollout: RolloutConfig) -> str:
    """Raises unless the engine is installed, or answers at each of its URLs."""
    for url in rollout.urls:
        try:
            local = is_this_machine(httpx.URL(url).host)
            httpx.get(f"{url.rstrip('/')}/health", timeout=5, trust_env=not local).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL):
            raise UserError(f"no {rollout.name} server answers at {redact_url(url)}: check {_ROLLOUT}.urls") from None
    if rollout.urls:
        return f"{rollout.name}, attached to {len(rollout.urls)} servers"
    python = rollout.interpreter
    try:
        found = subprocess.run([python, "-c", _PRINT_VERSION, rollout.name], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        install = "pip install -r requirements.txt, or " if rollout.name == "vllm" and not rollout.python else ""
        raise UserError(
            f"{python} has no {rollout.name}: set {_ROLLOUT}.name=native, or {install}set {_ROLLOUT}.python to the "
            "python of an environment that has it"
        ) from None
    return f"{rollout.name} {found.stdout.strip()}"


def check_stop_strings(rollout: RolloutConfig, stops: Sequence[str]) -> None:
    """A vLLM server that somebody else has started may refuse as many as the tools need."""
    for url in rollout.urls if rollout.name == "vllm" and len(stops) > _VLLM_STOP_STRINGS else ():
        body = {"prompt": [0], "max_tokens": 1, "stop": list(stops)}
        with suppress(httpx.HTTPError):  # a server that is merely slow is no reason to stop
            local = is_this_machine(httpx.URL(url).host)
            reply = httpx.post(f"{url.rstrip('/')}/v1/completions", json=body, timeout=30, trust_env=not local)
            if reply.is_client_error and "stop" in reply.text:
                raise UserError(
                    f"vLLM at {redact_url(url)} refuses the {len(stops)} closing tags of the tools and the answer: "
                    f"start it with VLLM_MAX_STOP_STRINGS={len(stops)}"
                )


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def _warn_of_full_ray_folder() -> None:
    folder = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    total, _, free = shutil.disk_usage(nearest_existing(folder))
    if free < max(_RAY_MIN_BYTES, (1 - _RAY_FULL_SHARE) * total):
        say(f"warning: Ray's folder {folder} has only {free / 1e9:.1f} GB free: set RAY_TMPDIR to one with more room")
