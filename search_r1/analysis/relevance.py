"""Whether a passage bears on a question, so that the answer in it is more than chance. Words alone decide."""

import re
from collections.abc import Iterable, Sequence

from retrieval.passage import Hit
from retrieval.terms import query_terms
from verl.trajectory import Question
from verl.utils.reward_score.qa_em import holds_answer

# Shares of the question's terms. A passage with none of the question's names needs the larger.
_SHARE, _SHARE_WITHOUT_A_NAME = 0.3, 0.6
_RARE = 3  # an answer that no more passages hold is seldom there by chance
_NAME = re.compile(r"(?<=\s)[\"“(]?([A-ZÀ-Þ][\w.-]*(?: (?:(?:of|the|de|la|van|von) )*[A-ZÀ-Þ][\w.-]*)*)")
_POSSESSIVE = re.compile(r"['’]s\b", re.IGNORECASE)
_QUALIFIER = re.compile(r" \(| - |, ")  # as in "Paris (band)", "Paris - History" and "Paris, Texas"
_CHOICE = re.compile(r"\b(?:or|between)\b|还是", re.IGNORECASE)


class Topic:
    def __init__(self, question: Question) -> None:
        self.text = question.as_query
        self._terms, self._names = _terms(self.text), _NAME.findall(self.text)
        self.is_choice = bool(_CHOICE.search(question.text)) and holds_answer(question.text, question.golden_answers)

    def bearing_on(self, hits: Iterable[Hit], leads: Iterable[Hit]) -> list[Hit]:
        """Those on the topic, and those about something that a lead names: a second hop."""
        leading = " ".join(hit.text for hit in self.leading(leads))
        return [hit for hit in hits if self._is_on_topic(hit) or _is_about(hit, leading)]

    def with_a_rare_answer(self, holders: Sequence[Hit]) -> list[Hit]:
        """`holders` are all the passages that hold the answer. If they are few, one term in common will do."""
        return [hit for hit in holders if self._share(hit)] if len(holders) <= _RARE else []

    def leading(self, hits: Iterable[Hit]) -> list[Hit]:
        """Those that a second hop can start from."""
        return [hit for hit in hits if _is_about(hit, self.text) or (self._names and self._is_on_topic(hit))]

    def subjects(self, hits: Iterable[Hit]) -> list[list[Hit]]:
        """The passages about each thing that the question names. A name inside a longer one is no such thing."""
        found: dict[str, list[Hit]] = {}
        for hit in hits:
            if _is_about(hit, self.text):
                found.setdefault(_subject(hit).casefold(), []).append(hit)
        return [
            found[name] for name in found if not any(holds_answer(other, [name]) for other in found.keys() - {name})
        ]

    def _is_on_topic(self, hit: Hit) -> bool:
        has_a_name = not self._names or holds_answer(_POSSESSIVE.sub("", hit.contents), self._names)
        return _is_about(hit, self.text) or self._share(hit) >= (_SHARE if has_a_name else _SHARE_WITHOUT_A_NAME)

    def _share(self, hit: Hit) -> float:
        return len(self._terms & _terms(hit.contents)) / max(1, len(self._terms))


def names_in(hit: Hit) -> list[str]:
    """Runs of capitalized words."""
    return list(dict.fromkeys(_NAME.findall(hit.text)))


def _is_about(hit: Hit, text: str) -> bool:
    """Whether `text` names the passage's subject."""
    return holds_answer(_POSSESSIVE.sub("", text), [_POSSESSIVE.sub("", _subject(hit))])


def _subject(hit: Hit) -> str:
    return _QUALIFIER.split(hit.title)[0]


def _terms(text: str) -> set[str]:
    return set(query_terms([text])[0])
