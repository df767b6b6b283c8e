"""How much arithmetic a model takes, and how fast this machine does it."""

import copy
import math
import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from verl.models.loading import decoder_layers, load_model_config


class Shape(NamedTuple):
    """A model's sizes, counted on a copy that has no weights."""

    weights: int
    embedding: int  # the weights of the output layer
    layer_weights: int  # the mean of a layer's
    active_weights: int  # those of all layers' matrices that one token is multiplied by
    linear_widths: int  # the inputs and outputs of all layers' linear maps, by which an adapter's size goes
    hidden: int
    layers: int
    query_width: int
    key_width: int
    mlp_width: int  # that one token passes through
    windows: tuple[float, ...]  # of each layer that attends


def shape_of(model_config: Any) -> Shape:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(model_config), attn_implementation="eager")
    text, blocks = model_config.get_text_config(), decoder_layers(model) or [model.get_decoder()]
    matrices = [(name, each) for block in blocks for name, each in block.named_parameters() if each.ndim > 1]
    used_experts = getattr(text, "num_experts_per_tok", None) or 1
    active = sum(
        each[0].numel() * used_experts if "experts" in name and each.ndim == 3 else each.numel()
        for name, each in matrices
    )
    heads = getattr(text, "num_attention_heads", 0)
    head_width = getattr(text, "head_dim", None) or text.hidden_size // max(heads, 1)
    query_width = heads * head_width
    key_width = (getattr(text, "num_key_value_heads", None) or heads) * head_width
    in_attention = 2 * text.hidden_size * (query_width + key_width)
    window = getattr(text, "sliding_window", None) or math.inf
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    windows = {"full_attention": math.inf, "sliding_attention": window}
    return Shape(
        weights=model.num_parameters(),
        embedding=text.vocab_size * text.hidden_size,
        layer_weights=sum(each.numel() for _, each in matrices) // text.num_hidden_layers,
        active_weights=active,
        linear_widths=sum(sum(each.shape) for _, each in matrices if each.ndim == 2),
        hidden=text.hidden_size,
        layers=text.num_hidden_layers,
        query_width=query_width,
        key_width=key_width,
        mlp_width=max(0, active // text.num_hidden_layers - in_attention) // (3 * text.hidden_size),
        windows=tuple(windows[kind] for kind in kinds if kind in windows),
    )


def forward_flops(shape: Shape, context_lengths: np.ndarray, logit_rows: int, unread: int = 0) -> int:
    """The FLOPs of a forward pass's matrix products, for tokens that each see a context of the given length.

    The last layer leaves out its output projection and its MLP for `unread` tokens. A backward pass takes twice as
    many, without recomputation.
    """
    pairs = sum(count * np.minimum(context_lengths, window).sum() for window, count in Counter(shape.windows).items())
    products = len(context_lengths) * shape.active_weights + logit_rows * shape.embedding
    products -= unread * shape.hidden * (shape.query_width + 3 * shape.mlp_width)
    return int(2 * products + 4 * pairs * shape.query_width)


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.5) -> float:
    """FLOPs a second of the fastest of several large products."""
    size = 8192 if device.type == "cuda" else 2048
    if device.type == "cpu":
        # Where bfloat16 is only emulated, one large product takes minutes.
        rate = _rate_at(256, device, dtype, seconds / 10)
        if 2 * size**3 / rate > 4 * seconds:
            return rate
    return _rate_at(size, device, dtype, seconds)


def _rate_at(size: int, device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    left, right = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
    result = left @ right
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        torch.mm(left, right, out=result)[0, 0].item()  # reading a value waits for a GPU
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def load_shape(path: str) -> Shape:
    return shape_of(load_model_config(path))
