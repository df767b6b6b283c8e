"""Rows laid out as a prefix tree: no padding, and each shared prefix computed once.

Sorted rows meet their tree in depth-first order, so each row adds only the tokens that follow what it shares with the
row before.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import ne

import numpy as np
import torch
from torch import Tensor

from verl.models.causal_attention import Scores
from verl.models.fast_paths import NO_FAST_PATHS, FastPaths
from verl.models.transfer import upload
from verl.models.tree_attention import tree_attention, varlen_tree_attention
from verl.models.varlen_attention import Segments

# A CPU is at full speed on far fewer tokens than a GPU, and a laptop has little memory for activations.
PASS_TOKENS = {"cpu": 1024, "cuda": 16384}
_MOST_SHARING_ON_A_GPU = 8


@dataclass
class PassLimit:
    """The most that one forward pass takes. A row longer than `tokens` goes alone, uncut."""

    tokens: int
    rows: int | None = None
    key: str = "ppo_max_token_len_per_gpu"  # the setting behind `tokens`
    stretch: float = 0.0  # a pass may hold this many times its longest row, so that long rows can share a prefix too
    can_shrink: bool = True  # not under FSDP, where the other ranks are already waiting in a collective
    sharing: float = math.inf  # its rows may add up to this many times `tokens`, since a GPU gathers keys for each row


def split_into_passes(rows: Sequence[Sequence[int]], limit: PassLimit) -> Iterator[list[int]]:
    """Indices of rows, in sorted order so that rows with a common prefix stay together."""
    current: list[int] = []
    tokens = gathered = longest = 0
    for index in sorted(range(len(rows)), key=lambda index: list(rows[index])):
        row = rows[index]
        added = len(row) - (_shared_length(rows[current[-1]], row) if current else 0)
        longest = max(longest, len(row))
        # A pass stretches by no more than the tokens that it spares, or rows with little in common would cost memory.
        spared = gathered + len(row) - tokens - added
        most = max(limit.tokens, min(limit.stretch * longest, longest + spared))
        too_many_tokens = added and (tokens + added > most or gathered + len(row) > limit.sharing * most)
        if current and (len(current) == limit.rows or too_many_tokens):
            yield current
            current = []
            tokens = gathered = 0
            added = len(row)
            longest = len(row)
        current.append(index)
        tokens += added
        gathered += len(row) if added else 0
    if current:
        yield current


def tokens_per_pass(rows: Sequence[Sequence[int]], limit: PassLimit) -> Iterator[int]:
    for indices in split_into_passes(rows, limit):
        yield sum(added_tokens([rows[index] for index in indices]))


def added_tokens(sorted_rows: Sequence[Sequence[int]]) -> list[int]:
    return [len(row) - _shared_length(previous, row) for previous, row in pairwise([(), *sorted_rows])]


def pass_limit(tokens: int | None, rows: int | None, key: str, device: torch.device) -> PassLimit:
    """A user's own number of tokens is strict."""
    sharing = _MOST_SHARING_ON_A_GPU if device.type == "cuda" else math.inf
    stretch = 0.0 if tokens else 1.25
    return PassLimit(tokens or PASS_TOKENS[device.type], rows, key, stretch, sharing=sharing)


class PrefixTree:
    """`rows` must be sorted. `places[i][t]` is where token t of row i lies among the flat tokens."""

    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device, fast: FastPaths = NO_FAST_PATHS) -> None:
        self.fast = fast
        self.read: Tensor | None = None
        ids: list[int] = []
        positions: list[int] = []
        self.places: list[np.ndarray] = []
        counts: list[int] = []
        paths: list[np.ndarray] = []
        previous_row: Sequence[int] = ()
        previous_places = np.empty(0, dtype=np.int64)
        for row in rows:
            shared = _shared_length(previous_row, row)
            new_places = np.arange(len(ids), len(ids) + len(row) - shared)
            previous_row = row
            previous_places = np.concatenate([previous_places[:shared], new_places])
            self.places.append(previous_places)
            if len(new_places):
                counts.append(len(new_places))
                paths.append(previous_places)
            ids.extend(row[shared:])
            positions.extend(range(shared, len(row)))
        self.segments = Segments.of(counts, paths, device)
        self.ids = upload(np.array(ids), device)
        self.context_lengths = np.array(positions) + 1
        self.positions = upload(np.array(positions), device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        attention = varlen_tree_attention if self.fast.varlen else tree_attention
        return attention(query[0], key[0], value[0], self.segments, scores).transpose(0, 1)[None]


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
