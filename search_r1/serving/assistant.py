"""Asking a trained model, from Python."""

import asyncio
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from retrieval.passage import Hit
from search_r1.llm_agent.policy import Policy
from verl.console import say
from verl.episodes.trajectory import Episode
from verl.episodes.turn import Turn
from verl.preflight.inference import reach_inputs
from verl.utils.reward_score.qa_em import holds_answer

if TYPE_CHECKING:
    from search_r1.serving.episodes import SharedEngine

Listener = Callable[[str], None]


@dataclass(frozen=True)
class Reply:
    question: str
    answer: str | None
    sources: tuple[Hit, ...]  # the passages that it was answered from, those that hold the answer first
    queries: tuple[str, ...]
    transcript: str
    stop_reason: str

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"sources": list(map(source_json, self.sources))}


class Assistant:
    """A model with its retriever. The prompt, budgets and retriever default to those that it was trained with."""

    def __init__(
        self,
        model: str | Path,
        *,
        index: str | Path | None = None,
        url: str | None = None,
        settings: Sequence[str] = (),
        served_name: str | None = None,
        tokenizer: str | None = None,
    ) -> None:
        self._open = ExitStack()
        opening = open_engine(str(model), Path(index) if index else None, url, settings, served_name, tokenizer)
        self._engine = self._open.enter_context(opening)
        weakref.finalize(self, self._open.close)

    def ask(
        self,
        question: str,
        history: Sequence[Reply] = (),
        *,
        on_text: Listener | None = None,
        on_result: Listener | None = None,
    ) -> Reply:
        """`history` holds a conversation's earlier replies. Only a model that was trained on dialogues is shown them.

        `on_text` gets the model's text as it is written, and `on_result` each reply: passages as their titles.
        """
        asking = self.ask_async(question, history, on_text=on_text, on_result=on_result)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            with ThreadPoolExecutor(1) as pool:  # a notebook has an event loop of its own
                return pool.submit(asyncio.run, asking).result()
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(asking)

    async def ask_async(
        self,
        question: str,
        history: Sequence[Reply] = (),
        *,
        on_text: Listener | None = None,
        on_result: Listener | None = None,
    ) -> Reply:
        """Like `ask`. Questions that are asked at the same time share batches, and a cancelled one stops sampling."""

        def on_event(event: str | Turn) -> None:
            if isinstance(event, str) and on_text:
                on_text(event)
            elif isinstance(event, Turn) and on_result:
                on_result(_result_of(event))

        pairs = [(each.question, each.answer or "") for each in history]
        return reply_of(await self._engine.run(question, pairs, on_event))

    @property
    def shows_history(self) -> bool:
        """If not, each question is answered on its own."""
        return self._engine.shows_history

    def close(self) -> None:
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def open_engine(
    model: str,
    index: Path | None,
    url: str | None,
    settings: Sequence[str],
    served_name: str | None = None,
    tokenizer: str | None = None,
) -> Iterator["SharedEngine"]:
    policy = Policy(model, served_name, tokenizer)
    config = policy.config(index, url, settings, {}, say)
    inputs = reach_inputs(config, config.mode, validate=False, follow=True)
    server = policy.reach(config)

    from search_r1.serving.episodes import SharedEngine

    with policy.running(inputs, server) as agent, closing(SharedEngine(agent, config)) as engine:
        yield engine


def source_json(hit: Hit) -> dict[str, Any]:
    return {"id": hit.id, "title": hit.title, "text": hit.text, **hit.place}


def _result_of(turn: Turn) -> str:
    results = [each for call in turn.calls for each in [hit.title for hit in call.passages] or [call.shown]]
    return "\n".join(each.strip() for each in [*results, *filter(None, [turn.notice, turn.user])])


def reply_of(episode: Episode) -> Reply:
    hits = {hit.contents: hit for call in episode.answered_from for hit in call.passages}.values()
    sources = sorted(hits, key=lambda hit: not holds_answer(hit.contents, [episode.answer or ""]))
    queries = tuple(call.argument for call in episode.searches)
    return Reply(
        episode.question.text, episode.answer, tuple(sources), queries, episode.transcript(), str(episode.stop_reason)
    )
