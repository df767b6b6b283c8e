"""The quick start's data: an encyclopedia of invented towns, people and things, so that no model can know an answer.

Training and validation each get a world of their own, and no name occurs in both.
"""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from retrieval.files import write_jsonl
from verl.utils.reward_score.abstaining import ABSTENTION

_STARTS = "Bar Bel Bren Cal Cor Dal Dor Dun Fal Fen Gal Gor Hal Kel Lan Mal Nor Pel Quin Sel Tal Tor Val Ver Wil Zan"
_MIDDLES = "a e i o u ar en il om ur"
_ENDS = "ban dor fen gard lin mir nor rath sk than ton vek wick zel"

# For each kind of entry: its passage, then each attribute's question, with {} for the entry.
_KINDS = {
    "town": (
        "{name} is a town on the river {river}. It was founded in {year}, and its ruler is {ruler}.",
        {"river": "Which river flows through {}?", "year": "In what year was {} founded?", "ruler": "Who rules {}?"},
    ),
    "person": (
        "{name} is a scholar who was born in {town}, studied under {teacher} and wrote the book {book}.",
        {"town": "Where was {} born?", "teacher": "Who taught {}?", "book": "Which book did {} write?"},
    ),
    "thing": (
        "{name} is a machine invented by {person} in {year}. It runs on {fuel}.",
        {"person": "Who invented {}?", "year": "In what year was {} invented?", "fuel": "What does {} run on?"},
    ),
}
# A two-hop question names an entry only through the one that links to it.
_LINKS = {"person": ("town", "the birthplace of {}"), "thing": ("person", "the inventor of {}")}


class ExampleFiles(NamedTuple):
    corpus: Path
    train: Path
    val: Path

    @classmethod
    def inside(cls, folder: Path) -> "ExampleFiles":
        return cls(folder / "corpus.jsonl", folder / "train.jsonl", folder / "val.jsonl")


def write_encyclopedia(folder: Path, seed: int = 0, train_count: int = 600, val_count: int = 90) -> ExampleFiles:
    """Half of the counted questions take two hops, so neither plan is a safe guess. No row says what to search for.

    A third as many again are worded alike, and ask about entries that the corpus lacks.
    """
    randomness = random.Random(seed)
    names = _invented_names(randomness)
    files = ExampleFiles.inside(folder)
    counts = {files.train: train_count, files.val: val_count}
    passages, questions = [], {file: list[dict[str, Any]]() for file in counts}
    for file, count in counts.items():
        for number in range(count):
            entries = _linked_entries(names, randomness)
            passages += [
                {"title": entry["name"], "text": _KINDS[kind][0].format(**entry)} for kind, entry in entries.items()
            ]
            questions[file].append(_question(entries, number % 2 == 1, randomness))
    for file, count in counts.items():
        for number in range(count // 3):
            question = _question(_linked_entries(names, randomness), number % 2 == 1, randomness)
            questions[file].append(question | {"data_source": "encyclopedia_no_entry", "golden_answers": [ABSTENTION]})
        write_jsonl(file, ({"id": f"{file.stem}_{number}", **row} for number, row in enumerate(questions[file])))
    write_jsonl(files.corpus, passages)
    return files


def _invented_names(randomness: random.Random) -> Iterator[str]:
    starts = _STARTS.split()
    middles = _MIDDLES.split()
    ends = _ENDS.split()
    names = sorted({a + b + c + d for a in starts for b in middles for c in ends for d in ("a", "o", "us", "ia")})
    randomness.shuffle(names)
    return iter(names)


def _linked_entries(names: Iterator[str], randomness: random.Random) -> dict[str, dict[str, str]]:
    town, river, ruler, person, teacher, book, thing, fuel = islice(names, 8)
    founded, invented = (str(randomness.randrange(1100, 1900)) for _ in range(2))
    return {
        "town": {"name": town, "river": river, "year": founded, "ruler": ruler},
        "person": {"name": person, "town": town, "teacher": teacher, "book": book},
        "thing": {"name": thing, "person": person, "year": invented, "fuel": fuel},
    }


def _question(entries: dict[str, dict[str, str]], two_hop: bool, randomness: random.Random) -> dict[str, Any]:
    kind = randomness.choice(list(_LINKS if two_hop else _KINDS))
    subject = entries[kind]["name"]
    if two_hop:
        kind, phrase = _LINKS[kind]
        subject = phrase.format(subject)
    attribute, question = randomness.choice(list(_KINDS[kind][1].items()))
    return {
        "data_source": "encyclopedia_two_hop" if two_hop else "encyclopedia_one_hop",
        "question": question.format(subject),
        "golden_answers": [entries[kind][attribute]],
    }
