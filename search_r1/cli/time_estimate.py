"""A rough forecast of the quick start's time, from the model's size and this machine's measured matmul rate."""

import math

import numpy as np

from verl.config import Config, resolve_budget
from verl.models.flops import forward_flops, load_shape, matmul_rate
from verl.models.loading import choose_device, choose_dtype

# Forward passes over an episode's tokens that each kind of work is worth, fitted to runs on a CPU.
_DEMONSTRATION = 6.0
_ROLLOUT = 3.5
_BRANCHED = 10.0
_EVALUATED = 2.5
_LOADING_AND_SAVING_SECONDS = 40


def estimate_minutes(config: Config, episode_tokens: int, reinforces: bool = True) -> int:
    model = config.actor_rollout_ref.model
    device = choose_device(config.trainer.device)
    flops_per_pass = forward_flops(load_shape(model.path), np.full(episode_tokens, episode_tokens), episode_tokens // 3)
    minutes_per_pass = flops_per_pass / matmul_rate(device, choose_dtype(model.dtype, device)) / 60
    trainer = config.trainer
    episodes = resolve_budget(config).trajectories_per_step
    rl_passes = (_BRANCHED if config.branches else _ROLLOUT) * episodes * (trainer.total_training_steps or math.inf)
    rl_minutes = min(rl_passes * minutes_per_pass, trainer.total_training_minutes or math.inf)
    other_passes = _DEMONSTRATION * config.warm_start.demonstrations * config.warm_start.epochs
    other_passes += _EVALUATED * 3 * (config.data.val_data_num or 500)
    minutes = other_passes * minutes_per_pass + _LOADING_AND_SAVING_SECONDS / 60
    return math.ceil(minutes + (rl_minutes if reinforces and math.isfinite(rl_minutes) else 0))
