"""The JSON files that Search-R1 writes for itself."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from retrieval.files.atomic import atomic_file
from retrieval.files.errors import NewerFormat, UserError


def encode_json(value: Any, indent: int | None = None) -> bytes:
    """UTF-8 JSON with non-ASCII text left readable."""
    # A lone surrogate has no UTF-8 form, and its backslash spelling is also its JSON escape.
    return json.dumps(value, ensure_ascii=False, indent=indent).encode("utf-8", "backslashreplace")


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as draft:
        draft.write_bytes(encode_json(value, indent=2) + b"\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic_file(path) as draft, draft.open("wb") as stream:
        stream.writelines(encode_json(row) + b"\n" for row in rows)


def read_versioned_json(path: Path, supported_version: int) -> dict[str, Any]:
    """Read an object whose `format_version` is at most `supported_version`."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or create it again.") from error
    if not isinstance(value, dict) or type(value.get("format_version")) is not int:
        raise UserError(f"{path} has no format_version, so Search-R1 did not write it. Check the path.")
    if value["format_version"] > supported_version:
        raise NewerFormat(path)
    return value
