"""From questions to finished trajectories of one turn, as plain RL needs them. A search agent adds its episode loop."""

from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from verl.config import Budget, Config, resolve_budget
from verl.config.agent_schema import AgentConfig
from verl.config.algorithm_schema import BranchingConfig
from verl.config.budget import MIN_TURN_TOKENS
from verl.config.rollout_schema import MultiTurnConfig
from verl.config.values import Mode, Truncation
from verl.console import say
from verl.data.dialect import PlainDialect
from verl.data.tokenizer import Tokenizer
from verl.engine import Engine, EngineOwner, Sampling
from verl.episodes.grammar import Grammar
from verl.episodes.handover import best_passages
from verl.episodes.question import Question
from verl.episodes.segment import Author
from verl.episodes.trajectory import Episode, Handover, Sampled
from verl.episodes.turn import Call, Turn
from verl.errors import UserError
from verl.frozen.reader import Reader
from verl.preflight.machine import uses_gpus
from verl.protocol import DataProto
from verl.utils.reward_score.search import Search
from verl.workers.rollout.event_loop import EventLoop
from verl.workers.rollout.single_turn import QUEUE, OnGroup, TurnSettings, run_episodes, single_turn_episode

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class GenerationSettings:
    agent: AgentConfig
    budget: Budget
    multi_turn: MultiTurnConfig
    mode: Mode = "search"
    # A baseline gets its mode's own prompt, and a turn with no answer is followed by an opened answer tag. Without
    # that, a model that was taught to search would score 0 there for its habits and not for what it does not know.
    baseline: bool = False
    truncation: Truncation = "error"
    paced: bool = False
    passages: int = 3  # the most that an episode hands to the reader

    @classmethod
    def of(cls, config: Config) -> Self:
        paced = config.is_deterministic("cuda" if uses_gpus(config.trainer) else "cpu")
        budget = resolve_budget(config)
        more: dict[str, Any] = {
            "truncation": config.data.truncation,
            "paced": paced,
            "passages": config.reader.passages,
        }
        return cls(config.agent, budget, config.multi_turn, config.mode, **more)

    @property
    def is_searcher(self) -> bool:
        return self.agent.searcher and self.mode == "search"

    @property
    def has_context(self) -> bool:
        """Whether the question's own hits are part of the prompt."""
        return self.mode == "rag" or self.is_searcher

    @property
    def speaks_json(self) -> bool:
        return self.multi_turn.format == "hermes" and self.mode == "search"

    @property
    def without_answer(self) -> str:
        default = "end" if self.speaks_json or self.is_searcher else "retry"
        return "retry" if self.baseline else self.agent.without_answer or default


class GenerationManager:
    reader: Reader | None = None

    def __init__(
        self, tokenizer: Tokenizer, actor_rollout_wg: EngineOwner, config: GenerationSettings, dialect: PlainDialect
    ) -> None:
        self.config = config
        self.dialect = dialect
        self.tokenizer = tokenizer
        self.workers = actor_rollout_wg
        self.loop = EventLoop()

    def make_prompts(
        self,
        questions: Sequence[Question],
        sampling: Sampling,
        seed: int,
        copies: int = 1,
        branching: BranchingConfig | None = None,
        with_greedy: bool = False,
        contexts: Sequence[Call | None] | None = None,
    ) -> DataProto:
        """`copies` trajectories of each question, each holding only its prompt; and one more `with_greedy`."""
        trajectories = list[Sampled]()
        for group, (question, context) in enumerate(zip(questions, contexts or self._contexts(questions), strict=True)):
            shown = context.shown if context else ""
            ids = self.dialect.prompt(question, self.config.mode, shown, use_stored=not self.config.baseline)
            ids = self.dialect.shorten(ids, self.config.budget.prompt.tokens, self.config.truncation)
            for sample in range(copies + with_greedy):
                trajectories.append(Episode(question, group, sample, context=context))
                trajectories[-1].segment.append(Author.PROMPT, ids)
        settings = TurnSettings(sampling, seed, self.dialect.grammar_after, self._read, self.config.paced)
        if with_greedy:
            settings = replace(settings, greedy_sample=copies)
        if branching:
            settings = replace(settings, candidates=branching.candidates, merge_duplicates=branching.merge_duplicates)
        return DataProto(trajectories, {"turn_settings": settings, "pad_token_id": self.tokenizer.pad_id})

    def run_llm_loop(self, prompts: DataProto, on_group: OnGroup | None = None) -> DataProto:
        """Run every episode to its end; unless paced, none waits for another. `on_group` gets each finished group."""
        if queue := prompts.meta_info.get(QUEUE):
            self.loop.run(self._end_batch())
            finished: DataProto = queue(prompts, self.run_episode)
            return finished
        with self.workers.sampling() as engine:
            self._run(run_episodes(engine, prompts, self.run_episode, on_group))
        return prompts

    async def run_episode(self, engine: Engine, trajectory: Episode, settings: TurnSettings) -> None:
        await single_turn_episode(engine, trajectory, settings, self.config.budget)

    def hand_over(self, episodes: Sequence[Episode]) -> float:
        """If there is a reader, it answers for these finished episodes. Returns the seconds that it took."""
        if not self.reader:
            return 0.0
        for each in episodes:
            each.handover = each.handover or Handover(best_passages(each.retrievals, self.config.passages))
        return self.reader.answer(episodes)

    def deeper_search(self, depth: int) -> Search | None:
        """A reward gets the passages of an episode's search from it, and `depth` more. Plain RL has no retriever."""
        return None

    def _contexts(self, questions: Sequence[Question]) -> Sequence[Call | None]:
        return [None] * len(questions)

    def _read(self, ids: Sequence[int], grammar: Grammar) -> Turn:
        turn = self.dialect.read(ids, grammar)
        if len(plain := self.tokenizer.without_special(ids)) < len(ids):
            turn = replace(turn, decoded=self.tokenizer.decode(plain))
        if self.config.without_answer == "message" and not turn.calls and turn.answer is None:
            return replace(turn, answer=grammar.without_reasoning(turn.text).strip() or None)
        return turn

    async def _end_batch(self) -> None:
        """A subclass forgets here what holds for one batch only."""

    def _run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        try:
            return self.loop.run(work)
        finally:
            self.loop.run(self._end_batch())


def fitting_questions(
    questions: Sequence[Question], dialect: PlainDialect, generation: GenerationSettings, drop_overlong: bool
) -> list[Question]:
    limit = generation.budget.prompt
    # Passages join the prompt later, and may be tokenized a little differently there.
    context = generation.budget.observation_tokens + MIN_TURN_TOKENS if generation.has_context else 0
    lengths = [each + context for each in dialect.prompt_lengths(questions, generation.mode, not generation.baseline)]
    kept = [(question, length) for question, length in zip(questions, lengths, strict=True) if length <= limit.tokens]
    if len(kept) < len(questions):
        longest = max(lengths)
        problem = (
            f"{len(questions) - len(kept)} of {len(questions)} prompts are over {limit.tokens} tokens "
            f"(question {questions[lengths.index(longest)].id} needs {longest})"
        )
        if kept and drop_overlong:
            say(f"{problem}, and are left out")
        elif not drop_overlong and generation.truncation != "error":
            say(f"{problem}, and lose their {generation.truncation}")
            kept = [(question, min(length, limit.tokens)) for question, length in zip(questions, lengths, strict=True)]
        else:
            other_remedies = ", or set data.filter_overlong_prompts=true or data.truncation" if kept else ""
            raise UserError(f"{problem}: raise {limit.key}{other_remedies}")
    if kept:
        generation.budget.require_room(max(length for _, length in kept))
    return [question for question, _ in kept]
