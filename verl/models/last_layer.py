"""After the last layer's attention no token affects another, so only those that predict something need the rest."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


@contextmanager
def only_at(tokens: Tensor, *modules: nn.Module) -> Iterator[None]:
    """The modules, which act on each token alone, compute only these `tokens`, and give zeros for the others."""
    length = 0

    def select(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        nonlocal length
        length = inputs[0].shape[1]
        return inputs[0].index_select(1, tokens)

    def spread(_: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return output.new_zeros(1, length, output.shape[2]).index_copy(1, tokens, output)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(select))
            hooks.enter_context(module.register_forward_hook(spread))
        yield
