"""Write under a temporary name, then rename, so that a reader never sees half of anything."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from retrieval.files.errors import UserError


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield an empty file beside `path`; it replaces `path` if the block succeeds."""
    target = path.resolve()
    if target.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file to write.")
    draft = _create_draft(target, Path.touch)
    try:
        yield draft
        _flush_to_disk(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield an empty folder beside `path`; it replaces `path` if the block succeeds."""
    target = path.resolve()
    if target.exists() and not target.is_dir():
        raise UserError(f"{path} is a file. Give the name of a folder to write.")
    draft = _create_draft(target, Path.mkdir)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _flush_to_disk(file)
        _swap_in(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def require_writable_folder(path: Path) -> None:
    """Find out now, and not after the work, that results cannot go to `path`. Nothing is created."""
    existing = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
    if not existing.is_dir():
        raise UserError(f"{existing} is a file. Give the name of a folder to write.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write in {existing}. Choose another place.")


def _create_draft(target: Path, create: Callable[[Path], None]) -> Path:
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        create(draft)
    except OSError as error:
        raise UserError(f"Cannot write in {target.parent}: {error.strerror}. Choose another place.") from error
    return draft


def _swap_in(draft: Path, target: Path) -> None:
    # A rename cannot replace a full folder, so the old one steps aside and is deleted only once the new one is in.
    previous = draft.with_suffix(".previous")
    try:
        if target.exists():
            target.rename(previous)
        draft.rename(target)
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
    shutil.rmtree(previous, ignore_errors=True)


def _flush_to_disk(file: Path) -> None:
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
