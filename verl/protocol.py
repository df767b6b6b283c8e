"""`DataProto`: the batch that passes from rollout to reward to update."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from verl.episodes.segment import Segment, joined
from verl.episodes.trajectory import Episode, Sampled, grouped, without_branches


@dataclass(eq=False)
class DataProto:
    """Trajectories, with what the trainer has computed for their policy tokens.

    `per_token[name][i]` has one value for each policy token of trajectory i. Tokens that the policy did not write have
    no place there, so they cannot reach a KL term, an advantage or a loss.
    """

    trajectories: list[Sampled]
    meta_info: dict[str, Any] = field(default_factory=dict)
    per_token: dict[str, list[Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.trajectories)

    @property
    def episodes(self) -> list[Episode]:
        """Without the branches, which a batch for training lists after their episodes."""
        return without_branches(self.trajectories)

    @property
    def batch(self) -> "PaddedBatch":
        return PaddedBatch(self)

    def select(self, indices: Sequence[int]) -> "DataProto":
        per_token = {key: [rows[index] for index in indices] for key, rows in self.per_token.items()}
        return DataProto([self.trajectories[index] for index in indices], self.meta_info, per_token)

    def groups(self) -> list[list[Episode]]:
        return grouped(self.episodes)


class PaddedBatch(Mapping[str, Tensor]):
    """Search-R1's padded tensors: prompts padded on the left, responses on the right.

    Training reads none of them, and each is large, so one is built only when it is asked for. A trajectory
    has one row. If its context was rewritten, that row has every turn and reply once, which no model saw as a whole.
    """

    def __init__(self, data: DataProto) -> None:
        self._rows = [joined(trajectory.own_segments) for trajectory in data.trajectories]
        self._pad: int = data.meta_info.get("pad_token_id", 0)
        self._prompt_width = max(row.prompt_length for row in self._rows)
        self._response_width = max(row.response_length for row in self._rows)
        self._per_token = data.per_token
        start = self._prompt_width
        self._builders: dict[str, Callable[[], Tensor]] = {
            "input_ids": lambda: self._whole(self._pad, lambda row: row.ids),
            "attention_mask": lambda: self._whole(0, lambda row: [1] * len(row.ids)),
            "position_ids": lambda: (self["attention_mask"].cumsum(dim=1) - 1) * self["attention_mask"],
            "prompts": lambda: self["input_ids"][:, :start],
            "responses": lambda: self["input_ids"][:, start:],
            "response_mask": lambda: self._spread([torch.ones(len(row.log_probs)) for row in self._rows]).long(),
            "info_mask": lambda: torch.cat([self["attention_mask"][:, :start], self["response_mask"]], dim=1),
            "responses_with_info_mask": lambda: self["responses"].masked_fill(self["response_mask"] == 0, self._pad),
            "old_log_probs": lambda: self._spread([torch.tensor(row.log_probs) for row in self._rows]),
        }

    def __getitem__(self, key: str) -> Tensor:
        return self._spread(self._per_token[key]) if key in self._per_token else self._builders[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._per_token or key in self._builders

    def __iter__(self) -> Iterator[str]:
        return iter({**self._builders, **self._per_token})

    def __len__(self) -> int:
        return len(self._builders.keys() | self._per_token.keys())

    def select(self, *keys: str) -> TensorDict:
        return TensorDict({key: self[key] for key in keys}, batch_size=[len(self._rows)])

    def _whole(self, fill: int, values: Callable[[Segment], Sequence[int]]) -> Tensor:
        padded = torch.full((len(self._rows), self._prompt_width + self._response_width), fill)
        for line, row in zip(padded, self._rows, strict=True):
            start = self._prompt_width - row.prompt_length
            line[start : start + len(row.ids)] = torch.tensor(values(row))
        return padded

    def _spread(self, values: Sequence[Tensor]) -> Tensor:
        padded = torch.zeros(len(self._rows), self._response_width)
        for line, row, value in zip(padded, self._rows, values, strict=True):
            line[torch.tensor(row.policy_positions, dtype=torch.long) - row.prompt_length] = value
        return padded
