"""Starting the workers that a configuration asks for: in this process, or under Ray."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from verl.config import Budget, Config, resolve_budget
from verl.console import say
from verl.data.tokenizer import Tokenizer
from verl.errors import UserError
from verl.models.loading import TUNED_MODEL_TYPES, choose_device, choose_dtype, load_model_config, why_plain
from verl.preflight.machine import sampler_devices
from verl.workers.actor_rollout import ActorRollout, LocalActorRollout
from verl.workers.memory_fit import MemoryPlan, device_memory
from verl.workers.rollout.pool import InferencePool
from verl.workers.worker_group import WorkerGroup

if TYPE_CHECKING:
    from verl.workers.ray_pool import RaySamplerPool


def within_positions(config: Config, with_critic: bool = False) -> Config:
    """The configuration under which no episode passes the positions of a model that reads it."""
    paths = [config.actor_rollout_ref.model.path, *[config.critic.model.path] * (with_critic and config.uses_critic)]
    paths += [config.distillation.teacher] if with_critic and config.distillation.teacher else []
    limits = {path: limit for path in paths if (limit := _positions(load_model_config(path).get_text_config()))}
    path, asked = min(limits, key=limits.__getitem__, default=None), resolve_budget(config).episode
    if path is None or asked.tokens <= limits[path]:
        return config
    ending = "an episode" if config.agent.context.policy == "stop" else "the window"
    say(f"{ending} ends at the {limits[path]:,} positions of {path}, before the budget's {asked.tokens:,} tokens")
    return replace(config, model_positions=limits[path])


def _positions(text_config: Any) -> int | None:
    """Scaled rotary embeddings reach further than `max_position_embeddings`, unless that counts them already."""
    positions = getattr(text_config, "max_position_embeddings", None)
    rope = getattr(text_config, "rope_parameters", None) or {}
    if not positions or rope.get("rope_type") not in ("yarn", "dynamic", "linear"):
        return positions
    unscaled = rope.get("original_max_position_embeddings") or positions
    return int(max(positions, unscaled * (rope.get("factor") or 1)))


def check_architecture(config: Config, budget: Budget) -> None:
    model, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    model_config = load_model_config(model.path)
    if reason := why_plain(model_config, budget.episode.tokens) if model.tuned else "model.tuned is false":
        say(f"{model.path} takes the slower, plain path, with its own attention and cache: {reason}")
    is_linear = model_config.model_type in TUNED_MODEL_TYPES and not getattr(
        model_config, "final_logit_softcapping", None
    )
    if rollout.name == "vllm" and rollout.temperature != 1 and not is_linear:
        raise UserError(
            "vLLM cannot give this model's log-probabilities at another temperature: "
            "set actor_rollout_ref.rollout.temperature=1"
        )


def print_device(config: Config) -> None:
    """Under Ray, each worker finds its own."""
    if config.trainer.workers == 1:
        device = choose_device(config.trainer.device)
        name = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
        dtype = choose_dtype(config.actor_rollout_ref.model.dtype, device)
        say(f"device: {name}, in {str(dtype).removeprefix('torch.')}")


def fitted_here(config: Config, budget: Budget) -> Config:
    """The configuration with which one learner fits this machine's device. Raises if there is none."""
    device = choose_device(config.trainer.device)
    return MemoryPlan(config, budget, device.type).fitted(device_memory(device, 1))


def start_actor_rollout(config: Config, budget: Budget, tokenizer: Tokenizer, *, for_rl: bool) -> ActorRollout:
    """`for_rl` adds the reference, the critic, the teacher and SePer's models where needed. The caller closes it."""
    seper = config.uses_seper and (for_rl or config.trainer.val_only)
    reference = (for_rl and config.uses_reference) or (seper and config.seper_uses_start)
    critic = for_rl and config.uses_critic
    models = {
        "reference": reference,
        "critic": critic,
        "seper": seper,
        "teacher": for_rl and config.distillation.enabled,
    }
    check_architecture(config, budget)
    gc.collect()  # reference cycles can keep earlier models and their optimizer alive
    if for_rl and config.trainer.v1.has_separate_samplers:
        return _start_apart(config, budget, models)
    print_device(config)
    if config.trainer.workers == 1:
        config = fitted_here(config, budget) if for_rl else config
        return LocalActorRollout(WorkerGroup(config, budget, tokenizer, mesh=None, **models), config, tokenizer)
    from verl.workers.ray_group import RayWorkerGroup
    from verl.workers.ray_pool import RayActorRollout
    from verl.workers.ray_ranks import Ranks

    ranks = Ranks(config, budget, models, for_rl)
    return RayActorRollout(ranks, RayWorkerGroup(ranks, budget, critic=critic))


def _start_apart(config: Config, budget: Budget, models: dict[str, bool]) -> ActorRollout:
    from verl.workers.ray_group import RayWorkerGroup
    from verl.workers.ray_pool import SeparateActorRollout
    from verl.workers.ray_ranks import Ranks

    policy, sampling = config.actor_rollout_ref, sampler_devices(config)
    no_servers = replace(policy, rollout=replace(policy.rollout, name="native"))
    with ExitStack() as on_failure:
        learners = Ranks(replace(config, actor_rollout_ref=no_servers), budget, models, True, sampling.workers)
        on_failure.callback(learners.close)
        model = replace(policy.model, dtype="bfloat16" if learners.dtype == torch.bfloat16 else "float32")
        awake = replace(policy, model=model, rollout=replace(policy.rollout, free_cache_engine=False))
        own = replace(config, trainer=sampling, actor_rollout_ref=awake)
        samplers = Ranks(own, budget, models=None, others=config.trainer.workers)
        on_failure.pop_all()
    return SeparateActorRollout(learners, RayWorkerGroup(learners, budget, critic=models["critic"]), samplers)


def start_samplers(config: Config, budget: Budget, tokenizer: Tokenizer) -> "InferencePool | RaySamplerPool":
    check_architecture(config, budget)
    print_device(config)
    gc.collect()
    if config.trainer.workers == 1:
        return InferencePool(config, budget, tokenizer)
    from verl.workers.ray_pool import RaySamplerPool
    from verl.workers.ray_ranks import Ranks

    return RaySamplerPool(Ranks(config, budget, models=None))
