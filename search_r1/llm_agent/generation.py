"""The episode loop: sample, parse, act, append. Training, validation, evaluation and demonstrations all run it."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from retrieval.passage import Hit
from search_r1.llm_agent.context_policies import load_policy
from search_r1.llm_agent.dialects.base import Dialect
from search_r1.llm_agent.dialects.json_calls import JsonDialect
from search_r1.llm_agent.dialects.tags import ANSWER_CUE, TagDialect
from search_r1.llm_agent.window import Window
from verl.concurrency import together
from verl.data.prompts import fill
from verl.data.tokenizer import Tokenizer
from verl.engine import Engine, EngineOwner, derive_seed
from verl.episodes.question import Question
from verl.episodes.segment import Author
from verl.episodes.trajectory import FAULTS, Episode, Sampled, StopReason
from verl.episodes.turn import SEARCH, Call, Turn
from verl.frozen.reader import Reader
from verl.interactions.conversation import Conversation, Interactions
from verl.tools.schemas import ToolResponse
from verl.tools.search_tool import SearchTool
from verl.tools.toolbox import Outcome, Toolbox
from verl.utils.reward_score.search import Search
from verl.workers.rollout.manager import GenerationManager, GenerationSettings
from verl.workers.rollout.single_turn import TurnSettings, room_in, sample_candidates

# Cutting a reply to size encodes it, and the event loop has requests to send meanwhile.
_TOKENIZING = ThreadPoolExecutor(1, "tokenizer")


class GenerationConfig(GenerationSettings):
    def dialect(self, tokenizer: Tokenizer, toolbox: Toolbox) -> Dialect:
        return (JsonDialect if self.speaks_json else TagDialect)(self.agent, tokenizer, toolbox.schemas)


class LLMGenerationManager(GenerationManager):
    dialect: Dialect

    def __init__(
        self,
        tokenizer: Tokenizer,
        actor_rollout_wg: EngineOwner,
        config: GenerationConfig,
        toolbox: Toolbox,
        interactions: Interactions | None = None,
        reader: Reader | None = None,
    ) -> None:
        super().__init__(tokenizer, actor_rollout_wg, config, config.dialect(tokenizer, toolbox))
        self.toolbox = toolbox
        self.reader = reader
        self._interactions = interactions
        self._context_policy = load_policy(config.agent.context)
        for tool in toolbox.reading:
            room = config.budget.observation_tokens
            tool.fit_pages(room - len(tokenizer.encode(self.dialect.as_reply("", room))), self._size_on_a_page)

    @property
    def search_tool(self) -> SearchTool:
        if self.toolbox.search is None:
            raise RuntimeError("this generation manager was built without a retriever")
        return self.toolbox.search

    async def run_episode(self, engine: Engine, trajectory: Episode, settings: TurnSettings) -> None:
        """The first candidate of each turn continues. No reward picks it, so the episode is a sample of the policy."""
        name = f"{derive_seed(settings.seed, trajectory.group, trajectory.sample):016x}"
        user = self._interactions.join(trajectory.question, name) if self._interactions else None
        budget, marker = self.config.budget, partial(self._marker, trajectory)
        window = Window(trajectory, engine, settings, budget, self.dialect, self.tokenizer, marker)
        exchange = 0
        while not trajectory.stop_reason:
            number = len(trajectory.turns)
            branches = await sample_candidates(engine, trajectory, settings, budget)
            trajectory.branches += branches
            exchange, *_ = await together(
                [self._act(trajectory, exchange, user, window), *(self._act(each, exchange) for each in branches)]
            )
            if not trajectory.stop_reason:
                settings.on_reply(trajectory.turns[number])
        if user:
            await user.end()

    async def execute_predictions(
        self, calls: Sequence[Call], extra_info: Mapping[str, Any] | None = None
    ) -> list[Call]:
        """Run a turn's calls together, and return each with its passages and the text to show."""

        async def execute(number: int, call: Call) -> Call:
            outcome = await self._outcome(number, call, extra_info or {})
            return await asyncio.get_running_loop().run_in_executor(_TOKENIZING, self._with_outcome, call, outcome)

        return await together(execute(*each) for each in enumerate(calls))

    def batch_search(self, queries: Sequence[str], topk: int | None = None) -> list[list[Hit]]:
        """Search outside an episode, for as many passages as an episode gets, or for `topk`."""
        return self._run(self.search_tool.search(queries, topk))

    def try_calls(self, calls: Sequence[Call]) -> list[Call]:
        """Run calls outside an episode, each as if it were alone in its turn."""
        return [done for (done,) in self._run(together(self.execute_predictions([call]) for call in calls))]

    async def context_of(self, question: Question) -> Call | None:
        """In rag mode, the search whose passages join the question's prompt."""
        if self.config.mode != "rag" or self.toolbox.search is None:
            return None
        (hits,) = await self.toolbox.search.search([question.as_query])
        return self.show(hits, question.as_query)

    def deeper_search(self, depth: int) -> Search | None:
        return partial(self.batch_search, topk=self.toolbox.search.topk + depth) if self.toolbox.search else None

    def show(self, hits: Sequence[Hit], query: str = "") -> Call:
        """A search that found `hits`, as an episode would be shown it."""
        return self._with_outcome(Call(SEARCH, query), Outcome(ToolResponse(passages=(tuple(hits),))))

    async def _act(
        self, trajectory: Sampled, exchange: int, user: Conversation | None = None, window: Window | None = None
    ) -> int:
        """Reply to the last turn, or set why the episode stops. Returns the exchange that the next turn works on."""
        turn = trajectory.turns[-1] = replace(trajectory.turns[-1], exchange=exchange)
        if trajectory.stop_reason in (StopReason.CONTEXT_FULL, *FAULTS):
            return exchange
        turns_with_reply = 1 if self.config.baseline else self.config.budget.searches
        may_reply = sum(each.exchange == exchange for each in trajectory.actions) <= turns_with_reply
        replied = await self._respond(trajectory, turn, may_reply, user)
        if not replied.has_reply and exchange < len(trajectory.question.follow_ups):
            replied = replace(replied, user=self.dialect.follow_up(trajectory.question.follow_ups[exchange].text))
            exchange += 1
        if not replied.has_reply:
            trajectory.turns[-1] = replied
            trajectory.stop_reason = trajectory.stop_reason or (
                StopReason.NO_ANSWER if may_reply else StopReason.MAX_TURNS
            )
            return exchange
        number = len(trajectory.turns) - 1
        trajectory.turns[number], trajectory.stop_reason = replied, None
        if key := await self._show_reply(trajectory, window):
            # The policy could never act on this reply, so it is left out: training sees what the sampler saw.
            trajectory.turns[number] = replace(turn, user_reward=replied.user_reward)
            trajectory.stop_reason, trajectory.limit_key = StopReason.CONTEXT_FULL, key
        return exchange

    async def _show_reply(self, trajectory: Sampled, window: Window | None) -> str | None:
        """Append the last turn's reply, or rewrite the context around it. If it has no room, returns the key to raise.

        No model ever reads the reply to a branch, so a branch has no `window`.
        """
        budget, segment, turn = self.config.budget, trajectory.segment, trajectory.turns[-1]
        executed = [call for call in turn.calls if call.executed]
        ids = self.dialect.reply(segment.ids, executed, turn.notice, turn.user)
        is_inline = turn.notice is not None and self.dialect.has_inline_notices
        reopens = is_inline and segment.ids[-1] in self.tokenizer.end_ids
        added = len(ids) - reopens
        rewrites = budget.needs_rewrite(len(segment.ids) + added, trajectory.response_length + added)
        if not rewrites and (room := room_in(trajectory, budget, added)).tokens < 1:
            return room.key
        if not window:
            return None
        read = [*segment.ids[segment.spans[-1].start : len(segment.ids) - reopens], *ids]
        decoded = self.tokenizer.decode(self.tokenizer.without_special(read))
        trajectory.turns[-1] = replace(turn, decoded=None if decoded == turn.transcript() else decoded)
        author = Author.TOOL if executed else Author.NOTICE if turn.notice else Author.USER
        if rewrites:
            return window.rewrite(await self._context_policy(window.in_sight(), window), author)
        if reopens:
            segment.take_back_end_token()
        segment.append(author, ids)
        return None

    async def _respond(self, trajectory: Sampled, turn: Turn, may_reply: bool, user: Conversation | None) -> Turn:
        """The turn, with what the tools, the interaction or a notice say to it."""
        config = self.config
        calls_tools = bool(turn.calls) and not self.config.baseline
        if calls_tools and may_reply:
            turn = replace(turn, calls=tuple(await self._call_tools(trajectory, turn.calls)))
        if user and (not calls_tools or (may_reply and user.after_tools)):
            message, reward = await user.respond(trajectory.messages(last=turn), may_reply)
            turn = replace(turn, user=message, user_reward=reward)
            if message or user.wants_to_stop:
                return turn
        if may_reply and not calls_tools and turn.answer is None and config.without_answer == "retry":
            return replace(turn, notice=ANSWER_CUE if config.baseline else self.dialect.invalid_action_notice)
        return turn

    async def _call_tools(self, trajectory: Sampled, calls: Sequence[Call]) -> list[Call]:
        return await self.execute_predictions(calls, trajectory.question.extra_info)

    async def _outcome(self, number: int, call: Call, extra_info: Mapping[str, Any]) -> Outcome:
        """`number` is the call's place in its turn."""
        most = self.config.multi_turn.max_parallel_calls
        if call.malformed or number >= most:
            return Outcome(error=call.error or f"a turn may make {most} calls", malformed=True)
        return await self.toolbox.execute(call.tool, call.parameters, extra_info)

    def _size_on_a_page(self, text: str) -> int:
        """In tokens, or in a share of them if a limit on characters would cut the reply sooner."""
        characters = self.config.multi_turn.max_tool_response_length or math.inf
        by_characters = len(text) * self.config.budget.observation_tokens / characters
        return max(len(self.tokenizer.encode(text)), math.ceil(by_characters))

    def _marker(self, episode: Episode, call: Call) -> str:
        names = [f"{self._passage_id(episode, hit)} {hit.title_line}".strip() for hit in call.passages]
        return fill(self.config.agent.context.marker, context="; ".join(names) or call.tool)

    def _passage_id(self, episode: Episode, hit: Hit) -> str:
        return hit.id

    def _with_outcome(self, call: Call, outcome: Outcome) -> Call:
        limits, response = self.config.multi_turn, outcome.response
        if outcome.error:
            response = ToolResponse(f"Error: {outcome.error}")
        elif response.text:
            text = _cut(str(response.text), limits.max_tool_response_length, limits.tool_response_truncate_side)
            response = replace(response, text=text)
        seen = self.dialect.observe(response, self.config.budget.observation_tokens)
        passages = tuple(hit for hits in response.passages for hit in hits)
        return replace(
            call,
            executed=True,
            passages=passages,
            shown=seen.text,
            evidence=seen.evidence if passages or (call.tool == SEARCH and not outcome.error) else "",
            truncated=seen.truncated,
            error=outcome.error,
            malformed=outcome.malformed,
            reward=outcome.reward,
            metrics=outcome.metrics,
        )

    def _contexts(self, questions: Sequence[Question]) -> Sequence[Call | None]:
        if not self.config.has_context:
            return super()._contexts(questions)
        return self._run(together(map(self.context_of, questions)))

    async def _end_batch(self) -> None:
        if self.loop.is_in_background:  # Episodes of other batches may be waiting for their searches.
            self.toolbox.forget_results()
        else:
            await self.toolbox.end_batch()


def _cut(text: str, characters: int | None, side: str) -> str:
    """As in verl, `side` is what stays: left is the start, right the end, and middle both."""
    if not characters or len(text) <= characters:
        return text
    head = {"left": characters, "middle": characters // 2, "right": 0}[side]
    return f"{text[:head]}…{text[len(text) - characters + head :]}"
