"""A decode step whose sequences find their cache slots in a table on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from verl.models.causal_attention import Scores
from verl.models.fast_paths import FastPaths
from verl.models.transfer import upload
from verl.workers.rollout.kv_cache import KVCache
from verl.workers.rollout.scheduler import Job


class SlotTable:
    """A row for each running job. A step sends only the slots that are new."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.slots = torch.zeros(rows, width, dtype=torch.int32, device=device)
        self._rows: dict[Job, int] = {}
        self._free = list(range(rows))

    def update(self, jobs: Sequence[Job]) -> list[int]:
        """Returns the jobs' rows."""
        places: list[int] = []
        slots: list[int] = []
        width = self.slots.shape[1]
        for job in jobs:
            if job not in self._rows:
                self._rows[job] = self._free_row()
                job.listed = 0
            start = self._rows[job] * width
            places += range(start + job.listed, start + job.cached)
            slots += job.slots[job.listed : job.cached].tolist()
            job.listed = job.cached
        entries = upload(np.array([places, slots]), self.slots.device)
        self.slots.view(-1).index_copy_(0, entries[0], entries[1].int())
        return [self._rows[job] for job in jobs]

    def _free_row(self) -> int:
        if not self._free:
            self._free = [self._rows.pop(job) for job in list(self._rows) if not job.cached]
        return self._free.pop()


class PagedLayout:
    """One new token for each sequence. Only tensors describe it, so a graph of one step serves the next."""

    read: Tensor | None = None

    def __init__(self, cache: KVCache, table: Tensor, inputs: Tensor, fast: FastPaths) -> None:
        self._cache = cache
        self._table = table
        self.fast = fast
        self.ids, self.positions, self._rows = inputs.unbind()
        self.slots = table[self._rows, self.positions].long()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        from verl.workers.rollout.paged_attention import paged_attention  # only a GPU's torch comes with Triton

        store = self._cache.write(layer, self.slots, key, value)
        queries = query[0].transpose(0, 1)
        output: Tensor = paged_attention(queries, store, self._table, self._rows, self.positions, *scores)
        return output[None]
