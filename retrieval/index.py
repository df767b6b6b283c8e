"""Build and open an index: one self-contained folder with a manifest, the passages, and a ranker's files."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

from retrieval import bm25
from retrieval.corpus import read_corpus
from retrieval.files import UserError, atomic_directory, read_versioned_json, write_json
from retrieval.passage import Hit
from retrieval.store import PassageStore, write_store

_FORMAT_VERSION = 1
_MANIFEST, _STORE_FOLDER, _BM25_FOLDER = "index.json", "passages", "bm25"
_METHODS = ("bm25",)
_BUILD_COMMAND = "search-r1 index CORPUS --out"

_Item = TypeVar("_Item")


class Retriever(Protocol):
    @property
    def fingerprint(self) -> str:
        """Equal for two indexes of the same passages with the same settings, wherever they were built."""

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        """Up to `topk` hits for each query, best first. Queries are plain text. Safe to call from many threads."""

    def __len__(self) -> int: ...


def build_index(corpus: Path, out: Path, method: str = "bm25") -> None:
    """Index `corpus` into `out`. An index of the same corpus is kept, and any other index is replaced."""
    if method not in _METHODS:
        raise UserError(f"Unknown index method {method!r}. Choose from: {', '.join(_METHODS)}.")
    _refuse_to_destroy(out)
    if corpus.exists() and not (corpus.is_file() or corpus.is_dir()):
        raise UserError(f"{corpus} is a pipe or a device, and a corpus is read twice. Save it to a file first.")
    next(read_corpus(corpus))  # a file that is no corpus fails here, before all of it is hashed
    recipe = {"method": method, "settings": bm25.SETTINGS, "corpus_sha256": _hash_file(corpus)}
    if _is_built(out, recipe):
        print(f"{out} already holds the index of {corpus}.", file=sys.stderr)
        return
    with atomic_directory(out) as draft:
        try:
            _write_index(corpus, draft, recipe)
        except (OSError, ValueError) as error:  # tantivy reports a full disk as ValueError
            raise UserError(f"Cannot write the index {out}: {error}. Check the free space on its disk.") from error


def open_index(path: Path) -> Retriever:
    if not (path / _MANIFEST).is_file():
        problem = f"is not an index: it has no {_MANIFEST}" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Build an index with `{_BUILD_COMMAND} DIR`, and give that folder.")
    manifest = read_versioned_json(path / _MANIFEST, _FORMAT_VERSION)
    remedy = f"Build it again with `{_BUILD_COMMAND} {path}`."
    if manifest.get("method") not in _METHODS or manifest.get("settings") != bm25.SETTINGS:
        raise UserError(f"The index {path} was built with a method or settings that this release lacks. {remedy}")
    try:
        store = PassageStore(path / _STORE_FOLDER)
        return _DiskIndex(store, bm25.Bm25Ranker(path / _BM25_FOLDER), manifest["fingerprint"])
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The index {path} is damaged or unreadable ({error}). {remedy}") from error


class _DiskIndex:
    def __init__(self, store: PassageStore, ranker: bm25.Bm25Ranker, fingerprint: str) -> None:
        self._store = store
        self._ranker = ranker
        self.fingerprint = fingerprint

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        if topk < 1:
            raise UserError(f"topk is {topk}. Ask for at least 1 passage.")
        rankings = self._ranker.rank(queries, topk)
        return [[self._store.hit(row, score) for row, score in ranking] for ranking in rankings]

    def __len__(self) -> int:
        return len(self._store)


def _write_index(corpus: Path, folder: Path, recipe: dict[str, Any]) -> None:
    # The corpus is copied whole first, so that a bad line is found before the slow part.
    passages_sha256 = write_store(_with_progress(read_corpus(corpus), "Reading"), folder / _STORE_FOLDER)
    store = PassageStore(folder / _STORE_FOLDER)
    bm25.write_bm25(_with_progress(store.contents(), "Indexing", len(store)), folder / _BM25_FOLDER)
    identity = json.dumps([passages_sha256, recipe["method"], recipe["settings"]], sort_keys=True)
    manifest = {
        "format_version": _FORMAT_VERSION,
        "fingerprint": hashlib.sha256(identity.encode()).hexdigest()[:16],
        "passages": len(store),
        "corpus": corpus.name,
        **recipe,
    }
    write_json(folder / _MANIFEST, manifest)


def _refuse_to_destroy(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Give a new or empty folder for the index.")
    names = set(os.listdir(out))
    foreign = names - {_MANIFEST, _STORE_FOLDER, _BM25_FOLDER} if _MANIFEST in names else names
    if foreign:
        raise UserError(f"{out} holds {min(foreign)}, which is no part of an index. Give a new or empty folder.")


def _is_built(out: Path, recipe: dict[str, Any]) -> bool:
    if not (out / _MANIFEST).exists():
        return False
    try:
        manifest = read_versioned_json(out / _MANIFEST, _FORMAT_VERSION)
    except UserError as error:
        raise UserError(f"{error} To build an index here, delete {out} first.") from error
    try:
        open_index(out)
    except UserError:
        return False
    return all(manifest.get(key) == value for key, value in recipe.items())


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _with_progress(passages: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    interval = 0.2 if sys.stderr.isatty() else 10  # a log file gets few updates
    with tqdm(passages, desc=label, total=total, unit=" passages", mininterval=interval) as bar:
        yield from bar
