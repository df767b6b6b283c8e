"""verl's tools import this decorator. Episodes are always recorded here, so it has nothing to add."""

from typing import TypeVar

__all__ = ["rollout_trace_op"]

_Function = TypeVar("_Function")


def rollout_trace_op(function: _Function) -> _Function:
    return function
