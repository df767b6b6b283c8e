"""The tensors of the KV cache, one slot a token, and attention that reads them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from verl.models.causal_attention import Scores, blocked_attention, fused_attention
from verl.models.cpu_tuning import zeros_off_the_heap
from verl.models.fast_paths import FastPaths
from verl.models.loading import Model, is_tuned
from verl.models.transfer import upload
from verl.models.varlen_attention import Segments, varlen_attention
from verl.workers.rollout.scheduler import Chunk

CPU_CACHE_BYTES = 2 * 2**30
_FIRST_CPU_TOKENS = 4096
_MAX_CPU_TOKENS = 2**20  # for a tiny model, the index would otherwise outweigh the tensors
# Keys and values are gathered for a few sequences at a time: on a CPU, few enough to stay in its own cache.
_GATHER_BYTES = {"cpu": 16 * 2**20, "cuda": 512 * 2**20}
_CONTEXT_STEP = 32  # oneDNN writes a new kernel for each new shape
_LONG_CHUNK = 48  # from here on a chunk is attended alone, and needs no mask


class KVCache:
    """A slot also keeps its token's last hidden state, so a context that is wholly cached needs no forward pass."""

    def __init__(self, model: Model, capacity: int) -> None:
        self._capacity, self.heads = capacity, model.config.num_attention_heads
        # A GPU's share is taken at once. A CPU's memory is the user's too, so there the cache grows as it fills.
        size = min(capacity, _FIRST_CPU_TOKENS) if model.device.type == "cpu" else capacity
        options = {"dtype": model.dtype, "device": model.device}
        self.layers = [torch.empty(size, *_slot_shape(model), **options) for _ in range(model.config.num_hidden_layers)]
        self.hidden = torch.empty(size, model.config.hidden_size, **options)

    def reserve(self, slots: int) -> None:
        if slots > len(self.hidden):
            size = min(self._capacity, max(slots, 2 * len(self.hidden)))
            self.hidden = _grown(self.hidden, size)
            for layer in range(len(self.layers)):
                self.layers[layer] = _grown(self.layers[layer], size)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns the layer's store: [slots, key or value, key heads, width]."""
        return self.layers[layer].index_copy_(0, slots, torch.stack([key[0], value[0]]).permute(2, 0, 1, 3))


def _grown(tensor: Tensor, size: int) -> Tensor:
    # The thread of the forward passes has a heap of its own, which the training pass could never use.
    larger = zeros_off_the_heap(tensor, size, *tensor.shape[1:])
    larger[: len(tensor)] = tensor
    return larger


def cache_capacity(model: Model, gpu_share: float) -> int:
    """How many tokens fit in the memory that the cache may take. On the plain path, the model has its own cache."""
    if not is_tuned(model):
        return _MAX_CPU_TOKENS
    values = model.config.num_hidden_layers * int(np.prod(_slot_shape(model))) + model.config.hidden_size
    slot_bytes: int = values * model.dtype.itemsize
    if model.device.type != "cuda":
        return min(CPU_CACHE_BYTES // slot_bytes, _MAX_CPU_TOKENS)
    torch.cuda.empty_cache()
    return int(gpu_share * torch.cuda.mem_get_info(model.device)[0]) // slot_bytes


def _slot_shape(model: Model) -> tuple[int, int, int]:
    return 2, model.config.num_key_value_heads, model.base_model.layers[0].self_attn.head_dim


class _Block(NamedTuple):
    """Chunks of one length, attended together."""

    tokens: slice
    key_rows: Tensor  # [chunks, key heads, longest context], into a layer seen as rows of one head's width
    bias: Tensor | None  # [chunks, 1, queries for one key head, longest context]


class _ChunkLayout:
    """One forward pass over new tokens whose history is in the cache."""

    read: Tensor | None = None  # A later context may end at any of them.

    def __init__(self, cache: KVCache, chunks: Sequence[Chunk], fast: FastPaths) -> None:
        self._cache = cache
        self._chunks = chunks
        self.fast = fast
        ids = [token for chunk in chunks for token in chunk.ids]
        positions = [np.arange(len(chunk.slots) - len(chunk.ids), len(chunk.slots)) for chunk in chunks]
        slots = np.concatenate([chunk.slots[-len(chunk.ids) :] for chunk in chunks])
        cache.reserve(int(slots.max()) + 1)
        inputs = upload(np.array([ids, np.concatenate(positions), slots]), cache.hidden.device)
        self.ids, self.positions, self.slots = inputs.unbind()


class VarlenLayout(_ChunkLayout):
    """All chunks attend in one kernel."""

    def __init__(self, cache: KVCache, chunks: Sequence[Chunk], fast: FastPaths) -> None:
        super().__init__(cache, chunks, fast)
        counts = [len(chunk.ids) for chunk in chunks]
        self._segments = Segments.of(counts, [chunk.slots for chunk in chunks], cache.hidden.device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        keys, values = self._cache.write(layer, self.slots, key, value).index_select(0, self._segments.paths).unbind(1)
        return varlen_attention(query[0].transpose(0, 1).contiguous(), keys, values, self._segments, scores)[None]


class CachedLayout(_ChunkLayout):
    """Chunks that are alike attend together, to a gathered copy of their keys and values."""

    def __init__(self, cache: KVCache, chunks: Sequence[Chunk], fast: FastPaths) -> None:
        super().__init__(cache, sorted(chunks, key=lambda chunk: (len(chunk.ids), len(chunk.slots))), fast)
        self._most_slots = _GATHER_BYTES["cpu" if cache.hidden.is_cpu else "cuda"] // cache.layers[0][0].nbytes
        self._blocks: dict[int | None, list[_Block]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        store = self._cache.write(layer, self.slots, key, value)
        heads = query.shape[1]
        kv_heads = key.shape[1]
        width = query.shape[3]
        is_fused = query.device.type != "cpu" and scores.is_plain
        rows = store.view(-1, width)
        outputs = []
        for tokens, key_rows, bias in self._within(scores.window):
            keys, values = (
                part.index_select(0, key_rows.view(-1)).view(*key_rows.shape, width) for part in (rows, rows[kv_heads:])
            )
            if bias is None:
                output = (fused_attention if is_fused else blocked_attention)(
                    query[0, :, tokens], keys[0], values[0], scores
                )
                outputs.append(output.transpose(0, 1))
                continue
            # The query heads that share a key head pass as its queries, so that it is read once.
            queries = (
                query[0, :, tokens]
                .view(heads, len(keys), -1, width)
                .transpose(0, 1)
                .reshape(len(keys), kv_heads, -1, width)
            )
            if is_fused:
                output = scaled_dot_product_attention(queries, keys, values, bias, scale=scores.scale)
            else:
                output = scores.capped((queries * scores.scale) @ keys.mT).add_(bias).softmax(dim=3) @ values
            outputs.append(output.reshape(len(keys), heads, -1, width).transpose(1, 2).reshape(-1, heads, width))
        return torch.cat(outputs)[None]

    def _within(self, window: int | None) -> list[_Block]:
        """Layers with the same window share their blocks. Keys before the window are not gathered."""
        if window not in self._blocks:
            blocks = self._blocks[window] = []
            chunks = self._chunks
            if window:
                chunks = [each._replace(slots=each.slots[-(window + len(each.ids) - 1) :]) for each in chunks]
            for members in _similar_chunks(chunks, self._most_slots):
                blocks.append(self._block(members, blocks[-1].tokens.stop if blocks else 0, window))
        return self._blocks[window]

    def _block(self, chunks: Sequence[Chunk], start: int, window: int | None) -> _Block:
        hidden, kv_heads = self._cache.hidden, self._cache.layers[0].shape[2]
        length, longest = len(chunks[0].ids), len(chunks[-1].slots)
        if length < _LONG_CHUNK:
            longest += -longest % _CONTEXT_STEP
        # Padding repeats a real slot: an unwritten one may hold a NaN, which no mask hides.
        slots = np.full((len(chunks), 1, longest), chunks[0].slots[0])
        for row, chunk in zip(slots, chunks, strict=True):
            row[0, : len(chunk.slots)] = chunk.slots
        key_rows = torch.from_numpy(2 * kv_heads * slots + np.arange(kv_heads)[:, None]).to(hidden.device)
        tokens = slice(start, start + length * len(chunks))
        if length >= _LONG_CHUNK:
            return _Block(tokens, key_rows, None)
        places = torch.tensor([len(chunk.slots) - length for chunk in chunks])[:, None] + torch.arange(length)
        places = places.view(-1, 1, length, 1).repeat(1, 1, self._cache.heads // kv_heads, 1)
        distances = (places - torch.arange(longest)).to(hidden.device)
        unseen = (distances < 0) | (distances >= (window or longest))
        return _Block(tokens, key_rows, hidden.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf))


def _similar_chunks(chunks: Sequence[Chunk], max_slots: int) -> Iterator[list[Chunk]]:
    members = [chunks[0]]
    for chunk in chunks[1:]:
        alike = len(members[0].ids) == len(chunk.ids) < _LONG_CHUNK
        if not alike or (len(members) + 1) * len(chunk.slots) > max_slots:
            yield members
            members = []
        members.append(chunk)
    yield members
