"""Choosing a run's fast paths. Each must first give the plain path's results, on this machine and this architecture."""

import copy
import os
import shutil
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from verl.config import Config
from verl.console import say
from verl.models import varlen_attention
from verl.models.compiled_layers import first_line, has_failed_to_compile
from verl.models.fast_paths import NO_FAST_PATHS, FastPaths
from verl.models.flops import shape_of
from verl.models.loading import load_model_config, rope_follows_length
from verl.workers.comparison import Comparison, Errors

_LEAST_WEIGHTS_TO_COMPILE = 50e6
_STAND_IN_VOCABULARY = 1024
_STAND_IN_WINDOW = 70
_LONGEST_TEXT = {"cpu": 150, "cuda": 2500}


class Trial(NamedTuple):
    name: str
    errors: Errors | None
    problem: str | None


def choose_fast_paths(
    config: Config,
    device: torch.device,
    dtype: torch.dtype,
    *,
    learns: bool,
    critic: bool = False,
    path: str | None = None,
) -> FastPaths:
    """For the actor, the critic, or a model at `path` that only scores."""
    policy = config.actor_rollout_ref
    own = config.critic.model if critic else policy.model
    samples = not (critic or path or policy.rollout.uses_servers)
    wanted = policy.model.fast_paths
    if wanted is False or not (learns or samples) or (wanted is None and device.type == "cpu" and not learns):
        return NO_FAST_PATHS
    model_config = load_model_config(path or own.path)
    names = [name for name, reason in obstacles(model_config, device, dtype).items() if not reason]
    left_out = set() if samples else {"paged", "graphs"}
    if policy.rollout.enforce_eager:
        left_out.add("graphs")
    if wanted is None and device.type == "cpu":
        left_out.add("paged")
    if wanted is None and shape_of(model_config).weights < _LEAST_WEIGHTS_TO_COMPILE:
        left_out.add("compile")
    if not (names := [name for name in names if name not in left_out]):
        return NO_FAST_PATHS

    say(f"checking the fast paths: {', '.join(names)} (actor_rollout_ref.model.fast_paths=false does without)")
    comparison = Comparison(
        stand_in(model_config), device, _LONGEST_TEXT[device.type], own.enable_gradient_checkpointing
    )
    limits = comparison.errors(dtype, NO_FAST_PATHS, samples=samples, learns=learns).allowance(dtype)
    passed = {}
    for name, _, problem in trials(comparison, dtype, names, limits, samples=samples, learns=learns):
        passed[name] = not problem
        if problem:
            say(f"warning: the fast path {name} is switched off, because {problem}")
    return FastPaths(**passed)


def obstacles(model_config: Any, device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Why each fast path cannot run here, or None if it can."""
    is_gpu = device.type == "cuda"
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and dtype == torch.float32
    is_capped = getattr(model_config, "attn_logit_softcapping", None)
    has_experts = getattr(model_config, "num_experts_per_tok", None)
    compiler = os.environ.get("CXX", "g++")
    needs: dict[str, dict[str, object]] = {
        "varlen": {
            "a GPU": is_gpu,
            "bfloat16": dtype != torch.float32,
            "flash-attn for capped scores": varlen_attention.HAS_FLASH_ATTN or not is_capped,
        },
        "paged": {
            "Triton": find_spec("triton"),
            "a GPU, or Triton's interpreter and float32": is_gpu or is_interpreted,
        },
        "compile": {"a C++ compiler": is_gpu or shutil.which(compiler), "a model without experts": not has_experts},
        "graphs": {
            "a GPU": is_gpu,
            "a model without experts": not has_experts,
            # Otherwise transformers reads the longest position back to the host, which a graph cannot do.
            "fixed rotary frequencies": not rope_follows_length(model_config),
        },
    }
    return {
        name: next((f"needs {need}" for need, is_met in own.items() if not is_met), None) for name, own in needs.items()
    }


def stand_in(model_config: Any) -> Any:
    """Two or three of the model's layers, with weights so large that each key of a context matters."""
    config = copy.deepcopy(model_config)
    config.num_hidden_layers = 2
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[0], next((kind for kind in kinds if kind != kinds[0]), kinds[0])]
        if len(set(kinds[:-1])) > 1:  # Training never compiles the last layer, so each kind must come before it.
            config.layer_types.append(kinds[0])
            config.num_hidden_layers = 3
    if getattr(config, "sliding_window", None):
        config.sliding_window = min(config.sliding_window, _STAND_IN_WINDOW)
    config.vocab_size = _STAND_IN_VOCABULARY
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    config.initializer_range = config.hidden_size**-0.5
    return config


def trials(
    comparison: Comparison,
    dtype: torch.dtype,
    names: Sequence[str],
    limits: Errors,
    *,
    samples: bool = True,
    learns: bool = True,
) -> Iterator[Trial]:
    """Each path is tried together with those that passed before it."""
    passed: dict[str, bool] = {}
    for name in names:
        errors = None
        fast = FastPaths(**passed, **{name: True})
        try:
            if fast.graphs and not fast.paged:
                problem: str | None = "it needs paged"
            else:
                errors = comparison.errors(dtype, fast, samples=samples, learns=learns)
                problem = "it did not compile" if fast.compile and has_failed_to_compile() else errors.beyond(limits)
        except Exception as error:
            problem = f"it failed with {first_line(error)}"
        passed[name] = not problem
        yield Trial(name, errors, problem)
