"""The settings of the agent: its retriever, its prompts and a searcher's reader."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from verl.config.declarations import Except, Trait, section, setting
from verl.config.values import (
    ContextPolicy,
    ContextTemplate,
    Count,
    HistoryForm,
    NonNegativeInt,
    Positive,
    QueryTemplate,
    Template,
    Text,
    TextList,
)


@dataclass(frozen=True)
class RetrieverConfig:
    url: TextList = setting(
        "http://127.0.0.1:8000/retrieve",
        "or a list of servers with one index, to share the load and fail over",
        Trait.SECRET_URLS,
    )
    index: Text | None = setting(None, "an index folder, opened in process; wins over url", Trait.MOVES_METRICS)
    topk: Annotated[int, Field(ge=1, le=1000)] = setting(3, "passages a search", Trait.MOVES_METRICS)
    encoder: Text | None = setting(None, "where a dense index's model is, if it has moved")
    reranker: Text | None = setting(
        None, "with index: a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2", Trait.MOVES_METRICS
    )
    candidates: Count = setting(10, "hits that the reranker reads")
    second_hop: bool = setting(
        False, "with index: also search for each query joined with its first passage", Trait.MOVES_METRICS
    )
    require_names: bool = setting(False, "hide a passage that has none of the query's names", Trait.MOVES_METRICS)
    timeout: Positive = setting(30, "seconds a request")
    retries: NonNegativeInt = setting(8, "they span 40 s; after these, the run saves and stops")


@dataclass(frozen=True)
class ReaderConfig:
    model: Text | None = setting(None, "a hub name, a folder, or a URL that ends in /v1", Trait.SECRET_URLS)
    served_name: Text | None = setting(None, "which of the URL's models, if it has several")
    passages: Annotated[int, Field(ge=1, le=100)] = setting(3, "the most that it is handed", Trait.MOVES_METRICS)
    prompt: ContextTemplate = setting(
        "Answer the question from the passages, in a few words.\n\n{context}\n\nQuestion: {question}",
        "with {context} and {question}",
    )
    direct_prompt: Template = setting(
        "Answer the question in a few words.\n\nQuestion: {question}", "when there are no passages"
    )
    max_tokens: Count = setting(32, "of its reply; a reasoning model needs far more")
    cache: Text | None = setting(
        None,
        "a file that keeps its replies, and a reranker's scores, from one command to the next",
        Except(Trait.RECORDED),
        Except(Trait.CHANGES_VALIDATION),
    )


@dataclass(frozen=True)
class BaselinesConfig:
    enable: bool = setting(True, "false: only the searcher is scored")
    reranker: Text | None = setting(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "unless retriever.reranker names one; null: no reranked rows"
    )
    candidates: Count = setting(20, "hits that it reads")


@dataclass(frozen=True)
class ContextConfig:
    policy: ContextPolicy = setting("stop", "stop, keep_last, summary, or FILE.py:NAME")
    keep_last: Count = setting(2, "turns whose tools' replies stay whole")
    turn_tokens: Annotated[int, Field(ge=8)] | None = setting(
        None, "kept free for the next turn, and the most that notes take; null: an eighth of the window"
    )
    marker: str = setting("[No longer shown: {context}]", "stands for a reply; {context} is its ids and titles")
    notes_prompt: str = setting(
        "Your context is full, and all but the question will be removed. Write what you have found, and what is "
        "left to find, in <notes> </notes>.",
        "asks for a summary",
    )


@dataclass(frozen=True)
class AgentConfig:
    context: ContextConfig = section(
        Except(Trait.SHAPES_PROMPTS), meaning="what happens when the window is full; see docs/long-episodes.md"
    )
    reading_tools: bool = setting(False, "add the tools open and find, and show each passage's id")
    searcher: bool = setting(
        False, "the policy only searches, and the reader answers; --config-name=searcher", Trait.SHAPES_REWARDS
    )
    searcher_prompt: ContextTemplate = setting(
        "Find the passages that answer the question. Search again if those below are not enough. Finish with the "
        "numbers of the passages to keep, best first, in <answer> </answer>.\n"
        "Question: {question}{context}",
        "it replaces the prompts stored in the data",
    )
    searcher_query: QueryTemplate = setting(
        "{query} {unmatched}",
        "what the retriever is sent; may also hold {question}, of which {unmatched} is what its own hits lack",
    )
    searcher_keeps: bool = setting(True, "false: its last search ends the episode, so it need not read those hits")
    prompt_template: Template | None = setting(None, "with {question}; replaces the prompts stored in the data")
    default_prompt: Template = setting(
        "Work out the answer to the question below. Put your reasoning in <{think}> </{think}>. To look something "
        "up, write <search> a query </search>, and passages come back in <information> </information>. Search "
        "again if you need to. Finish with a short answer in <answer> </answer>.\n"
        "Question: {question}\n",
        "for rows that store no prompt",
    )
    json_prompt: Template = setting(
        "Work out the answer to the question below, with the tools where they help. Finish with a short answer in "
        "<answer> </answer>.\n"
        "Question: {question}\n",
        "the same for JSON tool calls",
    )
    direct_prompt: Template = setting(
        "Work out the answer to the question below. Put your reasoning in <{think}> </{think}>. Finish with a "
        "short answer in <answer> </answer>.\n"
        "Question: {question}\n",
        "the same when there is no search",
    )
    follow_up_prompt: Template = setting("Question: {question}", "a dialogue's later questions")
    history: HistoryForm | None = setting(
        None,
        "what `ask` and `chat` show of earlier turns: hidden, answers or episodes; null: as in training",
        Except(Trait.MOVES_METRICS),
        Except(Trait.SHAPES_PROMPTS),
    )
    tag_tools_prompt: str = setting(
        "You also have the tools below. To use one, write its input between tags with its name, as <name> input "
        "</name>; if it needs several, write a JSON object there.\n"
        "{tools}",
        "a system message, if there are tools besides search",
    )
    json_tools_prompt: str = setting(
        'You have the tools below. To use one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call> and '
        "end your message.\n"
        "{tools}",
        "a system message, if the chat template does not describe tools in this form",
    )
    json_notice: str = setting(
        "That was neither a tool call nor an answer. Call a tool, or give the final answer in answer tags.",
        "follows a turn with no action, with JSON tool calls",
    )
    without_answer: Literal["retry", "end", "message"] | None = setting(
        None,
        "a turn with no action: retry (a notice), end (0 points) or message (as the answer); null: retry, in JSON end",
    )
    rag_prompt: ContextTemplate = setting(
        "Work out the answer to the question below from the passages. Put your reasoning in <{think}> </{think}>. "
        "Finish with a short answer in <answer> </answer>.\n"
        "Question: {question}{context}\n",
        "for `eval --mode rag`",
    )
    system_prompt: Text | None = setting(None, "goes with the prompts above; null leaves it to the chat template")
    invalid_action_notice: str = setting(
        "\nThat was neither a search nor an answer. Write a query in search tags, or the final answer in answer "
        "tags.\n",
        "follows a turn with no action",
    )
    reasoning_tag: Annotated[str, Field(pattern=r"^\w+$")] = setting("think", "fills {think}")
    native_reasoning: bool | None = setting(
        None, "tags inside reasoning are text; null: if the chat template knows the reasoning tag"
    )
