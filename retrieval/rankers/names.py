"""A retriever returns its best passage even where the corpus has none on the subject. Names tell those apart."""

import re
from collections.abc import Sequence

from retrieval.passage import Hit
from retrieval.rankers.terms import QUESTION_WORDS, query_terms


def mentioning_a_name(query: str, hits: Sequence[Hit]) -> list[Hit]:
    """The hits that hold one of the query's capitalised words. A query with no name keeps them all."""
    first, *later = (word if _may_be_a_name(word) else "" for word in re.findall(r"\w+", query) or [""])
    opening, names, *passages = query_terms([first, " ".join(later), *(hit.contents for hit in hits)])
    if not names:  # Any sentence begins with a capital, so that word alone rules nothing out.
        return list(hits)
    return [hit for hit, terms in zip(hits, passages, strict=True) if not {*opening, *names}.isdisjoint(terms)]


def _may_be_a_name(word: str) -> bool:
    return len(word) > 1 and word[0].isupper() and word.lower() not in QUESTION_WORDS
