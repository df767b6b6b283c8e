"""A rough forecast of the quick start's time, from the model's size and this machine's measured matmul rate."""

import math

from verl.config import Config, resolve_budget
from verl.workers.flops import forward_flops, matmul_rate
from verl.workers.models import choose_device, choose_dtype, load_model_config

# Forward passes over an episode's tokens that each kind of work is worth, fitted to runs on a CPU.
_DEMONSTRATION, _ROLLOUT, _EVALUATED = 6.0, 3.5, 2.5
_LOADING_AND_SAVING_SECONDS = 40


def estimate_minutes(config: Config, episode_tokens: int) -> int:
    model = config.actor_rollout_ref.model
    device = choose_device(config.trainer.device)
    flops_per_pass = forward_flops(
        load_model_config(model.path), episode_tokens, episode_tokens**2, episode_tokens // 3
    )
    rollouts = resolve_budget(config).trajectories_per_step * (config.trainer.total_training_steps or 1)
    passes = (
        _DEMONSTRATION * config.warm_start.demonstrations * config.warm_start.epochs
        + _ROLLOUT * rollouts
        + _EVALUATED * 3 * (config.data.val_data_num or 500)
    )
    seconds = passes * flops_per_pass / matmul_rate(device, choose_dtype(model.dtype, device))
    return math.ceil((seconds + _LOADING_AND_SAVING_SECONDS) / 60)
