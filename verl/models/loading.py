"""Loading transformers' models, for the tuned path or the plain one.

The architectures are always transformers' own. On the tuned path the attention function is ours, and it defers to the
`Layout` that comes with each forward pass: a prefix tree in training, the KV cache in sampling. On the plain path a
model keeps its own attention, cache and output layer.
"""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.modeling_layers import GenericForTokenClassification, GradientCheckpointingLayer

from retrieval.rankers.models import loading
from verl.config.devices import visible_gpus
from verl.errors import UserError
from verl.hub import locate_critic, locate_model
from verl.models.causal_attention import Scores
from verl.models.compiled_layers import allow_compiling
from verl.models.fast_paths import FastPaths

# Their layers are causal attention and an MLP or experts, and their logits are a product with the output layer.
TUNED_MODEL_TYPES = (
    *("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "smollm3"),
    *("gemma", "gemma2", "gemma3_text", "phi3", "olmo2"),
)
# What transformers passes to every attention function, and that bears on no result. Dropout is never applied.
_IDLE_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "output_router_logits"}
_ATTENTION = "search_r1"
_TUNED_KEY = "actor_rollout_ref.model.tuned"

Model = Any  # a transformers PreTrainedModel, whose attributes are too dynamic to type


class Layout(Protocol):
    """Flat tokens, and which of them see which."""

    ids: Tensor
    positions: Tensor
    fast: FastPaths
    read: Tensor | None  # the tokens whose last state is needed; None is all

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """Inputs are [1, heads, tokens, width]; the result is [1, tokens, heads, width]."""
        ...


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, each in others.items() if each is not None and name not in _IDLE_OPTIONS]:
        raise UserError(
            f"{type(module).__name__} asks for {unknown[0]}, which the tuned attention lacks: set {_TUNED_KEY}=false"
        )
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    layer = 0 if torch.compiler.is_compiling() else module.layer_idx  # else each layer would need its own graph
    return layout.attend(layer, query, key, value, Scores(scaling, sliding_window, softcap)), None


AttentionInterface.register(_ATTENTION, _attention)


def hidden_states(model: Model, layout: Layout) -> Tensor:
    """The last layer's output for each token: [tokens, hidden]."""
    output = model.base_model(
        input_ids=layout.ids[None], position_ids=layout.positions[None], use_cache=False, layout=layout
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def logit_cap(model: Model) -> float | None:
    return getattr(model.config, "final_logit_softcapping", None)


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("trainer.device=cuda, but torch sees no GPU: set trainer.device=cpu")
    if name == "auto" and visible_gpus() and not torch.cuda.is_available():
        cause = "cannot use its driver" if torch.version.cuda else "is built for CPUs"
        raise UserError(
            f"this machine has a GPU, but torch {torch.__version__} {cause}: install a build for the CUDA version "
            "that nvidia-smi shows, or set trainer.device=cpu"
        )
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = any(torch.cpu.get_capabilities().get(feature) for feature in ("amx_bf16", "avx512_bf16"))
    return torch.bfloat16 if fast else torch.float32


def choose_kernels(deterministic: bool) -> None:
    """Some of torch's kernels add in whatever order their threads arrive, on a CPU too."""
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # cuDNN's attention plans anew for every shape, and ours seldom repeat.
    _set_kernels(deterministic, warn_only=True, fill_memory=False, cudnn_attention=False)


@contextmanager
def using_kernels(deterministic: bool) -> Iterator[None]:
    """Choose the kernels for a while, and then leave torch's settings as they were."""
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        torch.backends.cuda.cudnn_sdp_enabled(),
    )
    choose_kernels(deterministic)
    try:
        yield
    finally:
        _set_kernels(*before)


@contextmanager
def strict_kernels(device: torch.device) -> Iterator[None]:
    """Where torch only has to warn, its GPU attention keeps a backward pass that adds in any order.

    Outside these passes it only warns, since it lists the sampler's `cumsum` among the kernels that it refuses.
    """
    is_lenient = torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()
    if device.type == "cpu" or not is_lenient:
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=True)


def _set_kernels(deterministic: bool, warn_only: bool, fill_memory: bool, cudnn_attention: bool) -> None:
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.utils.deterministic.fill_uninitialized_memory = fill_memory  # type: ignore[attr-defined]
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


def load_model_config(path: str) -> Any:
    name = locate_model(path)
    with loading(name):
        config = AutoConfig.from_pretrained(name)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"{path} is a {config.model_type} model, which transformers cannot run as a causal language model"
        )
    return config


def rope_follows_length(model_config: Any) -> bool:
    """Whether the rotary frequencies depend on the longest position of a pass."""
    return model_config.rope_parameters.get("rope_type") in ("longrope", "dynamic")


def why_plain(model_config: Any, episode_tokens: int = 0) -> str | None:
    """Why a model cannot take the tuned path, if it cannot."""
    if model_config.model_type not in TUNED_MODEL_TYPES:
        return f"it is a {model_config.model_type} model"
    if getattr(model_config, "use_bidirectional_attention", False):
        return "its attention is not causal"
    if model_config.model_type == "qwen3_moe" and model_config.sliding_window:
        return "its window is only in its mask"
    rope = model_config.rope_parameters
    fixed_up_to = rope.get("original_max_position_embeddings", model_config.max_position_embeddings)
    if rope_follows_length(model_config) and episode_tokens > fixed_up_to:
        return f"past {fixed_up_to} tokens, its rotary frequencies change with the longest text of a pass"
    return None


def takes_tuned_path(path: str, allowed: bool, episode_tokens: int) -> bool:
    return allowed and not why_plain(load_model_config(path), episode_tokens)


def is_tuned(model: Model) -> bool:
    return bool(model.config._attn_implementation == _ATTENTION)


def load_policy(path: str, tuned: bool = True) -> Model:
    model, missing = _load(AutoModelForCausalLM, path, load_model_config(path), tuned)
    _refuse_missing(path, missing)
    return model


def load_critic(path: str, tuned: bool = True) -> Model:
    """A one-output token classifier. A new head starts at zero, so that early advantages are not noise."""
    path = locate_critic(path)
    config = load_model_config(path)
    config.num_labels = 1
    model, missing = _load(critic_class(config), path, config, tuned)
    new_head = {name for name in missing if name.startswith(("score.", "classifier."))}
    _refuse_missing(path, missing - new_head)
    for name in new_head:
        nn.init.zeros_(model.get_parameter(name))
    return model


def critic_class(config: Any) -> Any:
    """transformers has a token classifier for only some families. For another, its generic one is put on the family."""
    if type(config) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        return MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)]
    policy: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    family = next(each for each in policy.__mro__ if each.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForTokenClassification")
    members = {"base_model_prefix": family.base_model_prefix, "__module__": family.__module__}
    return type(name, (GenericForTokenClassification, family), members)


def decoder_layers(model: Model) -> list[nn.Module]:
    """The blocks that FSDP gathers one at a time. A vision tower's are never run, and stay with the rest."""
    return [each for each in model.get_decoder().modules() if isinstance(each, GradientCheckpointingLayer)]


def _load(kind: Any, path: str, config: Any, tuned: bool) -> tuple[Model, set[str]]:
    """On the host and in the file's own dtype, so that a node's ranks do not each hold it in fp32."""
    name = locate_model(path)
    with loading(name):
        model, report = kind.from_pretrained(
            name,
            config=config,
            dtype="auto",
            attn_implementation=_attention_of(config, tuned),
            output_loading_info=True,
        )
    return _adapted(model), set(report["missing_keys"])


def random_policy(config: Any, tuned: bool) -> Model:
    """Its weights are in fp32, on torch's default device."""
    attention = _attention_of(config, tuned)
    return _adapted(
        AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype="float32", attn_implementation=attention)
    )


def _attention_of(config: Any, tuned: bool) -> str | None:
    if tuned and not why_plain(config):
        return _ATTENTION
    # torch's own kernel would leave the cap out.
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def _adapted(model: Model) -> Model:
    for module in model.modules():  # with dropout, the trainer would not see what the sampler saw
        for option, value in list(vars(module).items()):
            is_noise = "dropout" in option or "jitter" in option or (option == "p" and isinstance(module, nn.Dropout))
            if is_noise and isinstance(value, float):
                setattr(module, option, 0.0)
    for layer in decoder_layers(model) if is_tuned(model) else ():
        allow_compiling(layer)
    return model


def recompute_activations(model: Model) -> None:
    """Gradient checkpointing, whose method transformers has renamed since 5.17."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only the reentrant kind needs it, and it costs the compiler a graph


def _refuse_missing(path: str, missing: set[str]) -> None:
    if missing:
        raise UserError(f"{path} lacks the weight {min(missing)}: name a whole language model")
