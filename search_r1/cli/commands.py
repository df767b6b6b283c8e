"""One function for each command. Each checks its inputs before it imports torch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from retrieval.files import require_writable_folder
from retrieval.files.text import read_text
from search_r1.llm_agent.policy import Policy
from search_r1.warm_start.teacher_episodes import read_lessons, teachers_settings
from verl.config import MODEL_KEY, Trait, has_trait, load_config
from verl.config.spellings import MULTI_TURN
from verl.config.values import Mode
from verl.console import say
from verl.errors import UserError
from verl.preflight.inference import reach_inputs, retriever_keys
from verl.preflight.inputs import check_inputs, require_bare_questions
from verl.preflight.prompts import settle_prompts
from verl.runs.agent_settings import read_agent_settings
from verl.trainer import main_ppo

_NOT_IN_WARM_START = (
    lambda key: has_trait(key, Trait.RL_ONLY, Trait.VALIDATION_ONLY) and key != "data.val_files",
    "the warm start has its own keys, under warm_start",
)
_SCRIPTING = [f"warm_start.{name}" for name in ("queries", "abstain", "candidates")]
_NOT_WITH_EPISODES = (
    lambda key: _NOT_IN_WARM_START[0](key) or key in _SCRIPTING,
    "the warm start only imitates the episodes",
)
_VAL_KWARGS = "actor_rollout_ref.rollout.val_kwargs"


def train(settings: Sequence[str]) -> None:
    main_ppo.train_from_arguments(settings)


def warm_start(
    model: str,
    questions: Path | None,
    out: Path,
    index: Path | None,
    url: str | None = None,
    settings: Sequence[str] = (),
    report: Callable[[str], None] = say,
    episodes: Path | None = None,
) -> None:
    fixed = {MODEL_KEY: model, "do_search": True, **retriever_keys(index, url)}
    fixed |= {} if episodes else {"data.train_files": [questions], "data.dialogue_mode": "question"}
    defaults = read_agent_settings(model) or (teachers_settings(episodes) if episodes else {})
    unused = _NOT_WITH_EPISODES if episodes else _NOT_IN_WARM_START
    config = load_config(settings, defaults=defaults, fixed=fixed, report=report, unused=unused)
    if out.is_dir() and os.listdir(out):
        raise UserError(f"{out} is not empty: choose a new --out, or delete it")
    if lessons := read_lessons(episodes, config) if episodes else None:
        inputs = check_inputs(config, train=False, validate=False, search=bool(index or url))
        if inputs.client:  # The student only records it.
            lessons.searches.fingerprint = inputs.client.fingerprint
        asked = [each.question for each in lessons.episodes]
        inputs = settle_prompts(replace(inputs, train_questions=asked, client=lessons.searches))
    else:
        # Validation questions are read only to keep them out of the demonstrations.
        inputs = check_inputs(config, train=True, validate=bool(config.data.val_files), search=True)
        inputs = settle_prompts(replace(inputs, val_questions=[]))
        require_bare_questions(inputs.train_questions, "the warm start")

    from search_r1.warm_start import training

    training.warm_start(inputs, out, lessons)
    say(f"the warm-started model is in {out}")


def evaluate(
    model: str,
    questions: Path,
    out: Path,
    index: Path | None = None,
    url: str | None = None,
    mode: Mode | None = None,
    limit: int | None = None,
    settings: Sequence[str] = (),
    report: Callable[[str], None] = say,
    pass_at: int | None = None,
    prompt_file: Path | None = None,
    served_name: str | None = None,
    tokenizer: str | None = None,
) -> None:
    policy = Policy(model, served_name, tokenizer)
    fixed: dict[str, Any] = {"data.val_files": [questions]}
    fixed |= ({"data.val_data_num": limit} if limit else {}) | ({"do_search": True} if mode == "search" else {})
    # Passages in a prompt are no tool's reply, so a limit on those must not widen them.
    fixed |= {"data.dialogue_mode": "question", f"{MULTI_TURN}.max_tool_response_length": None} if mode == "rag" else {}
    fixed |= {f"{_VAL_KWARGS}.n": pass_at, f"{_VAL_KWARGS}.do_sample": True} if pass_at else {}
    fixed |= {"agent.prompt_template": read_text(prompt_file)} if prompt_file else {}
    config = policy.config(index, url, settings, fixed, report)
    mode = mode or config.mode
    inputs = reach_inputs(config, mode, validate=True)
    if config.agent.searcher and not config.reader.model:
        raise UserError("a searcher gives no answers: set reader.model, or score its passages with eval-retriever")
    if unscored := next(
        (each for each in inputs.val_questions if config.agent.searcher and not each.golden_answers), None
    ):
        raise UserError(f"question {unscored.id} has no gold answer: score the passages alone with eval-retriever")
    if mode != config.mode:
        require_bare_questions(inputs.val_questions, f"--mode {mode}")
    require_writable_folder(out)
    server = policy.reach(config)

    from search_r1.analysis import evaluation
    from search_r1.cli.analysis_commands import print_scores

    print_scores(evaluation.evaluate(inputs, mode, out, policy, server))


def export(checkpoint: Path, out: Path, hf_model_path: str | None = None) -> None:
    from verl.model_merger import export

    export.export(checkpoint, out, hf_model_path)
