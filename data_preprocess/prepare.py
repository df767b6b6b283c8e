"""Question files to Search-R1's parquet layout."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from retrieval.files import UserError, atomic_file
from verl.config.schema import AgentConfig, Config
from verl.trajectory import Question
from verl.utils.dataset import load_questions
from verl.utils.prompts import prompt_messages

FORMAT_VERSION = 1


def prepare(files: Sequence[Path], out: Path, config: Config, split: str = "train") -> Counter[str]:
    """Write `out`, and return the number of questions from each source."""
    if out.resolve() in {file.resolve() for file in files}:
        raise UserError(f"{out} is also an input: choose another --out")
    counts: Counter[str] = Counter()
    rows = []
    for question in load_questions(files, config.data.prompt_key):
        rows.append(_row(question, config.agent, {"split": split, "index": counts[question.data_source]}))
        counts[question.data_source] += 1
    columns = {name: _column(rows, name) for name in dict.fromkeys(name for row in rows for name in row)}
    table = pyarrow.table(columns, metadata={"search_r1_format_version": str(FORMAT_VERSION)})
    with atomic_file(out) as draft:
        pyarrow.parquet.write_table(table, draft)
    return counts


def _row(question: Question, agent: AgentConfig, place: dict[str, Any]) -> dict[str, Any]:
    extra_info = _without_empty_objects(dict(question.extra_info)) or {}
    carried = {name: extra_info.pop(name) for name in ("ability", "metadata") if name in extra_info}
    prompt = question.prompt
    if prompt is None or agent.prompt_template is not None:
        prompt = tuple(prompt_messages(agent, agent.prompt_template or agent.default_prompt, question.text))
    return {
        "id": question.id,
        "question": question.text,
        "golden_answers": list(question.golden_answers),
        "data_source": question.data_source,
        "prompt": list(prompt),
        "ability": "fact-reasoning",
        "reward_model": {"style": "rule", "ground_truth": {"target": list(question.golden_answers)}},
        "extra_info": place | extra_info,
        **carried,
    }


def _without_empty_objects(value: Any) -> Any:
    """Parquet cannot store an object with no fields."""
    if isinstance(value, list):
        return [_without_empty_objects(item) for item in value]
    if isinstance(value, dict):
        return {name: _without_empty_objects(item) for name, item in value.items()} or None
    return value


def _column(rows: Sequence[dict[str, Any]], name: str) -> Any:
    try:
        return pyarrow.array([row.get(name) for row in rows])
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise UserError(
            f"parquet cannot hold the column {name} ({error}): give each field one type in all rows, "
            "or train on the JSONL file as it is"
        ) from None
