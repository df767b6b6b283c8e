"""transformers' own decoder layers under `torch.compile`. One graph serves every layer and every number of tokens."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException

from verl.console import say
from verl.models.causal_attention import Scores
from verl.models.last_layer import only_at

_MOST_GRAPHS = 64  # of one kind of layer: for each role, with and without gradients, windows and adapters
_FEWEST_CPU_TOKENS = 48  # with fewer, entering a compiled graph takes longer than it saves
_attend: ContextVar[Callable[[Tensor, Tensor, Tensor, Scores], Tensor]] = ContextVar("attend")
_broken: set[type] = set()


def allow_compiling(layer: nn.Module) -> None:
    """The layer then runs compiled in each pass whose layout asks for that. Its copies do too."""
    kind: type = type(layer)
    layer.__class__ = _compilable(kind)


@functools.cache
def _compilable(kind: Any) -> type:
    eager = inspect.unwrap(kind.forward)  # transformers puts its checkpointing around the subclass's own
    compiled = functools.cache(lambda: torch.compile(eager, dynamic=True))

    def forward(layer: Any, *arguments: Any, layout: Any, **options: Any) -> Any:
        attention = layer.self_attn
        if layout.read is not None and attention.layer_idx == attention.config.num_hidden_layers - 1:
            with only_at(layout.read, attention.o_proj, layer.mlp):
                return eager(layer, *arguments, layout=layout, **options)
        is_small = layout.ids.is_cpu and len(layout.ids) < _FEWEST_CPU_TOKENS
        if layout.fast.compile and not is_small and kind not in _broken:
            try:
                with _compiling(layer, layout) as traced_layout:
                    return compiled()(layer, *arguments, layout=traced_layout, **options)
            except TorchDynamoException as error:
                _broken.add(kind)
                say(f"warning: {kind.__name__} cannot be compiled, and runs as it is: {first_line(error)}")
        return eager(layer, *arguments, layout=layout, **options)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def has_failed_to_compile() -> bool:
    return bool(_broken)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]


@contextmanager
def _compiling(layer: Any, layout: Any) -> Iterator[Any]:
    """Without gradients, attention is hidden from the compiler, which could otherwise copy a cache that it writes."""
    token = _attend.set(functools.partial(layout.attend, layer.self_attn.layer_idx))
    # Sizes that happen to be equal in the first pass must not be taken to be equal in all.
    with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        try:
            yield layout if torch.is_grad_enabled() else _HiddenLayout
        finally:
            _attend.reset(token)


class _HiddenLayout:
    @staticmethod
    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        output: Tensor = _hidden_attention(query, key, value, *scores)
        return output


@torch.library.custom_op("search_r1::hidden_attention", mutates_args=())
def _hidden_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
) -> Tensor:
    return _attend.get()(query, key, value, Scores(scale, window, cap)).contiguous()


_hidden_attention.register_fake(lambda query, *_: query.new_empty(query.transpose(1, 2).shape))
