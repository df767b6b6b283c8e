"""Causal attention over a prefix tree, with no length x length mask. Tensors are [1, heads, tokens, width]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention


class Segment(NamedTuple):
    """An unbranched run of tokens. Its descendants fill `end:reach`; `parent` is a segment's index, or -1."""

    start: int
    end: int
    reach: int
    parent: int


def tree_attention(query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float) -> Tensor:
    if query.device.type != "cpu":
        return attend_to_ancestors(query, key, value, segments, scale)
    output: Tensor = _AttendFromDescendants.apply(query, key, value, segments, scale)
    return output


def attend_to_ancestors(query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float) -> Tensor:
    """Each segment against its own path. GPU kernels take the lower-right causal bias as a flag."""
    sizes = [segment.end - segment.start for segment in segments]
    repeats = query.shape[1] // key.shape[1]
    keys, values = (tensor.repeat_interleave(repeats, dim=1).split(sizes, dim=2) for tensor in (key, value))
    paths: list[list[int]] = []
    outputs = []
    for index, (segment, queries) in enumerate(zip(segments, query.split(sizes, dim=2), strict=True)):
        paths.append([*(paths[segment.parent] if segment.parent >= 0 else ()), index])
        path_keys, path_values = (torch.cat([parts[at] for at in paths[-1]], dim=2) for parts in (keys, values))
        bias = causal_lower_right(queries.shape[2], path_keys.shape[2])
        outputs.append(scaled_dot_product_attention(queries, path_keys, path_values, attn_mask=bias, scale=scale))
    return torch.cat(outputs, dim=2)


class _AttendFromDescendants(torch.autograd.Function):
    """On a CPU the lower-right bias becomes a dense mask, so the work is turned round.

    A segment's keys are seen by its own tokens, causally, and by all of its descendants, which follow it: that is one
    upper-left causal call. A token's partial results are merged by their log-sum-exps, as in flash attention.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float
    ) -> Tensor:
        output = torch.empty_like(query, dtype=torch.float32)
        log_sums = torch.empty(query.shape[:3])
        for start, end, reach, parent in segments:
            part, part_log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, start:reach], key[:, :, start:end], value[:, :, start:end], is_causal=True, scale=scale
            )
            merged, merged_log_sums = output[:, :, start:reach], log_sums[:, :, start:reach]
            if parent < 0:
                merged.copy_(part)
                merged_log_sums.copy_(part_log_sums)
            else:
                merged.lerp_(part.float(), torch.sigmoid(part_log_sums - merged_log_sums)[..., None])
                merged_log_sums.copy_(torch.logaddexp(merged_log_sums, part_log_sums))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.segments, ctx.scale = segments, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        grad_key, grad_value = torch.empty_like(key), torch.empty_like(value)
        for start, end, reach, _ in ctx.segments:
            readers, own = (
                (slice(None), slice(None), slice(start, reach)),
                (slice(None), slice(None), slice(start, end)),
            )
            grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad_outputs[0][readers],
                query[readers],
                key[own],
                value[own],
                output[readers],
                log_sums[readers],
                dropout_p=0.0,
                is_causal=True,
                scale=ctx.scale,
            )
            grad_query[readers].add_(grads[0])
            grad_key[own], grad_value[own] = grads[1:]
        return grad_query.to(query.dtype), grad_key, grad_value, None, None
