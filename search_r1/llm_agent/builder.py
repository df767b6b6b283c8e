"""The one way from checked inputs to an agent, for training, the warm start and evaluation alike."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace

from retrieval.files import UserError
from search_r1.llm_agent.dialects.tags import Mode, TagDialect
from search_r1.llm_agent.generation import GenerationConfig, LLMGenerationManager
from verl.config import Budget, resolve_budget
from verl.config.budget import MIN_TURN_TOKENS
from verl.trajectory import Question
from verl.utils.console import say
from verl.utils.preflight import RunInputs
from verl.utils.tokenizer import Tokenizer
from verl.workers.worker_group import WorkerGroup


@dataclass(frozen=True)
class Agent:
    tokenizer: Tokenizer
    budget: Budget
    workers: WorkerGroup
    manager: LLMGenerationManager
    train_questions: list[Question]
    val_questions: list[Question]


def build_agent(inputs: RunInputs, *, learn: bool = False, baseline: Mode | None = None) -> Agent:
    """Prompts are measured before any weights load. `learn` adds the reference and the critic, if they are needed."""
    config = inputs.config
    tokenizer = Tokenizer.load(config.actor_rollout_ref.model.path)
    mode: Mode = baseline or ("search" if config.do_search else "direct")
    budget = resolve_budget(config)
    generation = GenerationConfig(config.agent, budget, config.retriever.topk, mode, truncation=config.data.truncation)
    if baseline:
        generation = replace(generation, budget=replace(budget, searches=0), baseline=True)
    train, val = (
        _fitting(questions, TagDialect(config.agent, tokenizer), generation, config.data.filter_overlong_prompts)
        for questions in (inputs.train_questions, inputs.val_questions)
    )
    budget = resolve_budget(config, len(train))
    gc.collect()  # reference cycles can keep an earlier agent's models and optimizer alive
    workers = WorkerGroup(
        config, budget, tokenizer, reference=learn and config.uses_reference, critic=learn and config.uses_critic
    )
    return Agent(
        tokenizer, budget, workers, LLMGenerationManager(tokenizer, workers, generation, inputs.client), train, val
    )


def _fitting(
    questions: Sequence[Question], dialect: TagDialect, generation: GenerationConfig, drop_overlong: bool
) -> list[Question]:
    limit = generation.budget.prompt
    # In rag mode the passages join the prompt later, and may be tokenized a little differently there.
    context = generation.budget.observation_tokens + MIN_TURN_TOKENS if generation.mode == "rag" else 0
    lengths = [
        len(dialect.prompt(question, generation.mode, use_stored=not generation.baseline)) + context
        for question in questions
    ]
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
