"""Upstream verl's FSDP checkpoints: one `model_world_size_W_rank_R.pt` for each rank."""

import pickle
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from retrieval.files import UserError
from verl.utils.hub import VERL_FIRST_SHARD


def read_verl_shards(folder: Path) -> dict[str, Tensor]:
    first = max(folder.glob(VERL_FIRST_SHARD), key=lambda file: file.stat().st_mtime)
    ranks = int(first.name.split("_")[3])
    shards = [_read(folder / f"model_world_size_{ranks}_rank_{rank}.pt") for rank in range(ranks)]
    return {name: _joined([shard[name] for shard in shards], f"{name} in {folder}") for name in shards[0]}


def _read(file: Path) -> dict[str, Tensor]:
    try:
        shard: dict[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{file} is missing, damaged or more than tensors: copy every rank's file ({cause})") from None
    return shard


def _joined(parts: list[Tensor], what: str) -> Tensor:
    first = parts[0]
    if not isinstance(first, DTensor):
        return first  # verl saves plain tensors only where nothing was sharded
    *outer, placement = first.placements
    if not all(each.is_replicate() for each in outer):
        raise UserError(f"{what} is sharded in two dimensions: merge it with verl's own model_merger")
    pieces = [part._local_tensor for part in parts[: first.device_mesh.shape[-1]] if isinstance(part, DTensor)]
    if placement.is_replicate():
        return pieces[0]
    return torch.cat([piece for piece in pieces if piece.numel()], dim=getattr(placement, "dim", 0))
