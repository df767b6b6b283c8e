"""Turn the rows of a user's corpus into passages in Search-R1's layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retrieval.files import Record, UserError, read_records

_ID_KEYS = ("id", "_id")


def read_corpus(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each row as a string `id`, `contents`, and whatever other fields it has."""
    row = -1
    for row, record in enumerate(read_records(path)):
        yield _as_passage(record, row)
    if row < 0:
        raise UserError(f'{path} holds no passages. Write one a line, like {{"title": "...", "text": "..."}}.')


def _as_passage(record: Record, row: int) -> dict[str, Any]:
    fields = dict(record.fields)
    given_ids = [value for key in _ID_KEYS if (value := fields.pop(key, None)) is not None]
    contents = fields.pop("contents", None)
    if isinstance(contents, str):
        contents = _with_title_line(contents)
    elif isinstance(fields.get("text"), str):
        contents = _join(fields.pop("title", None), fields.pop("text"))
    else:
        raise UserError(
            f'{record.where}: a passage needs a string in "contents", or in "text" with an optional "title". '
            f"This row has: {', '.join(record.fields) or 'no keys'}."
        )
    return {"id": str(given_ids[0] if given_ids else row), "contents": contents, **fields}


def _with_title_line(contents: str) -> str:
    # Readers take the first line for the title, so a passage of one line would reach the policy with no body.
    if "\n" in contents.rstrip():
        return contents
    title, tab, text = contents.partition("\t")
    return _join(title, text) if tab else _join(None, contents)


def _join(title: object, text: str) -> str:
    title_line = "" if title is None else " ".join(str(title).split())
    return f'"{title_line}"\n{text}'
