"""A stretch of tokens that the model saw as a whole. It is one training row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain
from typing import NamedTuple


class Author(StrEnum):
    PROMPT = "prompt"
    POLICY = "policy"
    TOOL = "tool"
    NOTICE = "notice"
    USER = "user"
    CARRIED = "carried"  # what a rewritten context begins with: the prompt again, and what is kept of earlier turns


class Span(NamedTuple):
    author: Author
    start: int
    end: int
    version: int | None = None  # of the weights that sampled it: the optimizer steps that they had taken
    resumed: tuple[tuple[int, int], ...] = ()  # after each interruption: the tokens so far, and the next version

    @property
    def versions(self) -> list[int | None]:
        """One for each token."""
        versions = [self.version] * (self.end - self.start)
        for done, version in self.resumed:
            versions[done:] = [version] * len(versions[done:])
        return versions


@dataclass
class Segment:
    """Ids that a model has read never change: text is decoded from them, and never encoded back."""

    ids: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # the sampler's, one for each of `policy_positions`
    shared: int = 0  # how many of its first spans another segment trains
    opening: str | None = None  # if the context was rewritten: as text, what follows the prompt before its first turn

    def append(
        self,
        author: Author,
        ids: Sequence[int],
        log_probs: Sequence[float] = (),
        version: int | None = None,
        resumed: tuple[tuple[int, int], ...] = (),
    ) -> None:
        if len(log_probs) != (len(ids) if author is Author.POLICY else 0):
            raise ValueError("policy tokens, and no others, come with one log-probability each")
        self.spans.append(Span(author, len(self.ids), len(self.ids) + len(ids), version, resumed))
        self.ids.extend(ids)
        self.log_probs.extend(log_probs)

    def take_back_end_token(self) -> None:
        """So that the assistant's message can continue. That token is then neither read nor trained on."""
        del self.ids[-1], self.log_probs[-1]
        self.spans[-1] = self.spans[-1]._replace(end=len(self.ids))

    def fork(self) -> "Segment":
        return Segment([*self.ids], [*self.spans], shared=len(self.spans))

    @property
    def policy_spans(self) -> list[Span]:
        """Those that this segment trains, one for each turn."""
        return [span for span in self.spans[self.shared :] if span.author is Author.POLICY]

    @property
    def prompt_length(self) -> int:
        return self.spans[0].end

    @property
    def response_length(self) -> int:
        return self.spans[-1].end - self.prompt_length

    @property
    def policy_positions(self) -> list[int]:
        return list(chain.from_iterable(range(span.start, span.end) for span in self.policy_spans))


def joined(segments: Sequence[Segment]) -> Segment:
    """As if the window had had no end: the first, and then what each later one added."""
    first, *later = segments
    whole = Segment([*first.ids], [*first.spans], [*first.log_probs], first.shared) if later else first
    for segment in later:
        shift = len(whole.ids) - segment.prompt_length
        whole.spans += [span._replace(start=span.start + shift, end=span.end + shift) for span in segment.spans[1:]]
        whole.ids += segment.ids[segment.prompt_length :]
        whole.log_probs += segment.log_probs
    return whole
