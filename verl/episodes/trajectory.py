"""An episode, and the two lesser things that are scored like one: a branch, and a dialogue's exchange."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

from retrieval.passage import Hit
from verl.episodes.question import Question
from verl.episodes.segment import Author, Segment, Span
from verl.episodes.turn import SEARCH, Call, Fault, Turn


class StopReason(StrEnum):
    ANSWER = "answer"
    NO_ANSWER = "no_answer"
    MAX_TURNS = "max_turns"
    CONTEXT_FULL = "context_full"
    # Only a served model's episodes end in these.
    REFUSED = "refused"
    SERVER_WINDOW = "server_window"
    STILL_REASONING = "still_reasoning"


FAULTS = (StopReason.REFUSED, StopReason.SERVER_WINDOW, StopReason.STILL_REASONING)


@dataclass(frozen=True)
class Handover:
    """The whole passages that an episode gives the reader, best first, and what the reader made of them."""

    passages: tuple[Hit, ...]
    fell_back: bool = False  # the searcher wrote nonsense, so these are the question's own hits
    answer: str | None = None
    reader_tokens: int = 0
    fault: Fault | None = None  # of a served reader

    def as_search(self) -> Call:
        """The passages as the reader is shown them."""
        text = "\n".join(hit.contents for hit in self.passages)
        return Call(SEARCH, "", executed=True, passages=self.passages, shown=text, evidence=text)


Grade = float | str  # a score, or why it could not be given


class Diagnosis(NamedTuple):
    cause: str
    evidence: str


@dataclass(eq=False)
class Trajectory(ABC):
    """A question's turns, and what they earned. Rewards and metrics read this structure, never tags in a string."""

    question: Question
    group: int  # the question's place in its batch, so never shared by two questions
    sample: int = 0
    _: KW_ONLY
    context: Call | None = None  # a search whose passages are part of the prompt
    turns: list[Turn] = field(default_factory=list)
    stop_reason: StopReason | None = None
    limit_key: str | None = None  # the key to raise, when the context filled up
    reward: float = 0.0
    reward_terms: dict[str, float] = field(default_factory=dict)  # they sum to the reward
    turn_rewards: dict[int, float] = field(default_factory=dict)  # the parts of it that single turns earned
    reward_metrics: dict[str, float] = field(default_factory=dict)
    reward_failure: str | None = None  # then the reward means nothing
    grades: dict[str, Grade] = field(default_factory=dict)  # by the judge, and by a user's own function

    @property
    @abstractmethod
    def spans(self) -> Sequence[Span]: ...

    @property
    def policy_spans(self) -> list[Span]:
        """One for each of its own turns."""
        return [span for span in self.spans if span.author is Author.POLICY][self.own_turns.start :]

    @property
    def own_turns(self) -> range:
        return range(len(self.turns))

    @property
    def actions(self) -> list[Turn]:
        """Its turns, less those in which it wrote notes."""
        return [turn for turn in self.turns if not turn.is_notes]

    @property
    def is_pruned(self) -> bool:
        return False

    @property
    def ran_out(self) -> bool:
        """It never ended: it had no turn or no room left."""
        return self.stop_reason in (StopReason.MAX_TURNS, StopReason.CONTEXT_FULL)

    @property
    def outcome_reward(self) -> float:
        """The part of the reward that no single turn earned."""
        return self.reward - sum(self.turn_rewards.values())

    @property
    def answer(self) -> str | None:
        return self.turns[-1].answer if self.turns else None

    @property
    def executed_calls(self) -> list[Call]:
        return [call for turn in self.turns for call in turn.calls if call.executed]

    @property
    def searches(self) -> list[Call]:
        return [call for call in self.executed_calls if call.is_search]

    @property
    def retrievals(self) -> list[Call]:
        """The search whose passages are in the prompt, if there is one, and then the policy's own."""
        return [*filter(None, [self.context]), *self.searches]

    @property
    def answered_from(self) -> list[Call]:
        """The passages that whoever answers has been shown."""
        return self.retrievals

    @property
    def has_invalid_turn(self) -> bool:
        return not all(turn.valid for turn in self.turns)

    @property
    def well_formed(self) -> bool:
        has_ended = bool(self.turns) and self.turns[-1].answer is not None
        return has_ended and all(turn.well_formed for turn in self.turns)

    def tokens_by(self, author: Author) -> int:
        return sum(span.end - span.start for span in self.spans if span.author is author)

    def exchanges(self) -> Sequence["Trajectory"]:
        """One for each of its questions."""
        return [self]

    def transcript(self) -> str:
        """All that follows the prompt, as a person would read it."""
        return "".join(turn.transcript() for turn in self.turns)

    def decoded_response(self) -> str:
        """The same as the model read it, with the chat template's words and without special tokens."""
        return "".join(turn.transcript() if turn.decoded is None else turn.decoded for turn in self.turns)

    def messages(self, last: Turn) -> list[dict[str, Any]]:
        """The episode as a chat, ending with `last`. The final message also names the question and any answer."""
        question = [self.question, *self.question.follow_ups][last.exchange]
        messages: list[dict[str, Any]] = [
            dict(each) for each in self.question.prompt or [{"role": "user", "content": self.question.opening}]
        ]
        for answer, asked in self.question.since_opening:
            messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": asked}]
        for turn in [*self.actions[:-1], last]:
            messages.append({"role": "assistant", "content": turn.text})
            messages += [{"role": "tool", "content": call.shown} for call in turn.calls if call.executed]
            messages += [{"role": "user", "content": text} for text in (turn.notice, turn.user) if text]
        messages[-1] |= {"question": question.text, "answer": last.answer}
        return messages


@dataclass(eq=False, kw_only=True)
class Sampled(Trajectory):
    """It has the tokens that it was sampled in, and can be trained on. Each rewrite of its context starts a segment."""

    segments: list[Segment] = field(default_factory=lambda: [Segment()])

    @property
    def segment(self) -> Segment:
        """The one that the next turn continues."""
        return self.segments[-1]

    @property
    def own_segments(self) -> list[Segment]:
        """Those that hold its own turns. Each is a training row."""
        return self.segments

    @property
    def spans(self) -> Sequence[Span]:
        return [span for segment in self.segments for span in segment.spans]

    @property
    def log_probs(self) -> list[float]:
        """The sampler's, one for each token of its own turns."""
        return [value for segment in self.own_segments for value in segment.log_probs]

    @property
    def versions(self) -> list[int | None]:
        """Of the weights that sampled each token of its own turns."""
        return [version for segment in self.own_segments for span in segment.policy_spans for version in span.versions]

    @property
    def prompt_length(self) -> int:
        return self.segments[0].prompt_length

    @property
    def response_length(self) -> int:
        """Each turn and each reply counts once, however often it is carried over."""
        return sum(segment.response_length for segment in self.segments)


@dataclass(eq=False, kw_only=True)
class Branch(Sampled):
    """An episode up to some state, and then another candidate for the next turn. That last turn alone is its own."""

    number: int  # which candidate it is; the episode's own is 0

    @property
    def own_segments(self) -> list[Segment]:
        return self.segments[-1:]

    @property
    def own_turns(self) -> range:
        return range(len(self.turns) - 1, len(self.turns))

    @property
    def is_pruned(self) -> bool:
        """It could have continued. So it has no outcome, and is judged by its last turn alone."""
        return self.stop_reason is None


@dataclass(eq=False, kw_only=True)
class Exchange(Trajectory):
    """The turns of a dialogue that work on one of its questions."""

    written: list[Span]

    @property
    def spans(self) -> Sequence[Span]:
        return self.written


@dataclass(eq=False, kw_only=True)
class Episode(Sampled):
    branches: list[Branch] = field(default_factory=list)
    handover: Handover | None = None  # with one, the reader's answer is the episode's
    diagnoses: list[Diagnosis | None] = field(default_factory=list)  # for each exchange; None where it is right
    rag_evidence: list[bool | None] = field(default_factory=list)  # for each exchange: whether RAG shows an answer
    _exchanges: list[Exchange] = field(default_factory=list, init=False, repr=False)

    @property
    def answer(self) -> str | None:
        return self.handover.answer if self.handover else super().answer

    @property
    def answered_from(self) -> list[Call]:
        return [self.handover.as_search()] if self.handover else self.retrievals

    @property
    def is_asked_for_notes(self) -> bool:
        """Only the context in which notes are written holds nothing new."""
        return self.segment.spans[-1].author is Author.CARRIED

    def fork(self, number: int) -> Branch:
        """A branch that shares all turns so far, and still needs its own."""
        segments = [*self.segments[:-1], self.segment.fork()]
        own: dict[str, Any] = {"number": number, "segments": segments, "turns": [*self.turns]}
        return Branch(self.question, self.group, self.sample, context=self.context, **own)

    def exchanges(self) -> Sequence[Trajectory]:
        """A finished dialogue has one for each question, and each has a reward of its own."""
        if not self.question.follow_ups:
            return [self]
        if not self._exchanges:
            spans = self.policy_spans
            for number, question in enumerate(self.question.one_by_one()):
                own = [at for at, turn in enumerate(self.turns) if turn.exchange == number]
                parts: dict[str, Any] = {"written": [spans[at] for at in own], "turns": [self.turns[at] for at in own]}
                self._exchanges.append(
                    Exchange(question, self.group, self.sample, stop_reason=self.stop_reason, **parts)
                )
        return self._exchanges


_Kind = TypeVar("_Kind", bound=Trajectory)


def with_branches(episodes: Iterable[Episode]) -> list[Sampled]:
    """Each episode, followed by its branches."""
    listed = list[Sampled]()
    for episode in episodes:
        listed += [episode, *episode.branches]
    return listed


def without_branches(trajectories: Iterable[Trajectory]) -> list[Episode]:
    return [each for each in trajectories if isinstance(each, Episode)]


def handover_of(trajectory: Trajectory) -> Handover | None:
    return trajectory.handover if isinstance(trajectory, Episode) else None


def fault_of(trajectory: Trajectory) -> Fault | None:
    """What kept a served model, the policy or its reader, from answering."""
    handover = handover_of(trajectory)
    return (handover and handover.fault) or (trajectory.turns[-1].fault if trajectory.turns else None)


def grouped(trajectories: Iterable[_Kind]) -> list[list[_Kind]]:
    groups: dict[int, list[_Kind]] = {}
    for trajectory in trajectories:
        groups.setdefault(trajectory.group, []).append(trajectory)
    return list(groups.values())


def exchanges_of(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    return [exchange for trajectory in trajectories for exchange in trajectory.exchanges()]


def by_source(trajectories: Sequence[_Kind]) -> dict[str, list[_Kind]]:
    sources: dict[str, list[_Kind]] = {}
    for trajectory in trajectories:
        sources.setdefault(trajectory.question.data_source, []).append(trajectory)
    return dict(sorted(sources.items()))
