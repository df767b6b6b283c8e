"""Scoring a model on questions, through the same episode loop that trains it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from retrieval.files import encode_json, locked_folder, short_digest, write_json, write_jsonl
from search_r1.analysis.baselines import Baselines, Rankings, clock, handed_over, recall_at, timed
from search_r1.analysis.causes import cause_shares
from search_r1.analysis.diagnosis import diagnose
from search_r1.analysis.evidence_recall import look_up_rag_evidence
from search_r1.analysis.scores import summarize
from search_r1.llm_agent.policy import Policy
from verl.config import Config, resolve_budget
from verl.config.loader import flat_settings
from verl.config.values import Mode
from verl.console import say
from verl.episodes.handover import RANKED, searchers_handover
from verl.episodes.question import Question
from verl.episodes.saved_form import episode_from_json, episode_to_json
from verl.episodes.trajectory import (
    Episode,
    by_source,
    grouped,
)
from verl.errors import NewerFormat, UserError
from verl.frozen.model import ServerFailure
from verl.frozen.reader import Reader, open_reader
from verl.hub import locate_model
from verl.models.cpu_tuning import keep_freed_memory
from verl.preflight.inputs import RunInputs
from verl.runs.agent_settings import agent_settings
from verl.runs.saved_episodes import EPISODES, SUMMARY, SUMMARY_VERSION, read_summary
from verl.trainer.validation import OverflowWarner, validation_rollouts, validation_sampling
from verl.utils.reward_manager import RewardFailure, score_exact_match
from verl.utils.reward_score.grades import CUSTOM, GRADES, Grader, describe_failed_grades

if TYPE_CHECKING:
    from verl.frozen.server import Server

_UNFINISHED, _UNFINISHED_REPLIES = "unfinished.jsonl", "unfinished_replies.sqlite"
BASELINES = "baselines"


def evaluate(inputs: RunInputs, mode: Mode, out: Path, policy: Policy, server: "Server | None") -> dict[str, Any]:
    """Write `trajectories.jsonl` and `summary.json` into `out`, and return the summary. A stopped one resumes."""
    reader = replace(inputs.config.reader, cache=inputs.config.reader.cache or str(out / _UNFINISHED_REPLIES))
    inputs = replace(inputs, config=replace(inputs.config, reader=reader))
    with locked_folder(out, f"another evaluation is writing to {out}: choose another --out"):
        _refuse_another(out, _settings(inputs, mode, server, inputs.val_questions))
        try:
            grader = Grader(inputs.config, out)
            if reader.model and mode != "search":
                summary = _evaluate_reader(inputs, mode, out, server, grader)
            else:
                summary = _evaluate_policy(inputs, mode, out, policy, server, grader)
        except ServerFailure as error:
            raise ServerFailure(f"{error} Run the same command to resume.") from None
        _require_most_grades(summary, inputs.config)
        for name in (_UNFINISHED, _UNFINISHED_REPLIES):
            (out / name).unlink(missing_ok=True)
    return summary


def _evaluate_policy(
    inputs: RunInputs, mode: Mode, out: Path, policy: Policy, server: "Server | None", grader: Grader
) -> dict[str, Any]:
    config, client = inputs.config, inputs.client
    baseline = None if mode == config.mode else mode
    baselines = Baselines(client, config) if client and config.agent.searcher and config.baselines.enable else None
    with policy.running(inputs, server, baseline) as agent:
        keep_freed_memory()
        questions = agent.val_questions
        settings: dict[str, Any] = _settings(inputs, mode, server, questions) | {
            "episodes": len(questions) * config.actor_rollout_ref.rollout.val_kwargs.n,
            "decoding": asdict(validation_sampling(config)),
            "dtype": agent.dtype,
            "engine": "api" if server else config.actor_rollout_ref.rollout.name,
            **agent_settings(config, () if baseline else questions, agent.budget.scope),
        }
        journal = _Journal(out / _UNFINISHED, _identity(config, settings, questions), config)
        reranker = client.reranker if client else None
        done, start = {each.group for each in journal.episodes}, clock(reranker)
        rollouts = validation_rollouts(agent.manager, questions, config, f"Evaluating ({mode})", done, journal.add)
        seconds = (clock(reranker) - start) / len(rollouts) if rollouts else None
        trajectories = sorted([*journal.episodes, *rollouts], key=lambda each: (each.group, each.sample))
    OverflowWarner(config)(rollouts)
    if agent.client:  # The server's own value held for an option that it refused, and nobody here knows that value.
        settings["decoding"] |= {name: None for name in agent.client.lost_options if name in settings["decoding"]}
        _note_refused(settings, "model", agent.client.lost_options)
    _note_grader(settings, grader, config)
    more: dict[str, Any] = {}
    if agent.reader:
        _note_refused(settings, "reader", agent.reader.lost_options)
        reading = agent.manager.hand_over(trajectories) / len(trajectories)
        more["seconds"] = seconds and seconds + reading
    if mode != "direct" and config.trainer.diagnose and agent.toolbox.search and not config.agent.searcher:
        look_up_rag_evidence(trajectories, agent.manager)
    if agent.reader and config.agent.searcher:
        depth = max(RANKED, config.reader.passages)
        found = [searchers_handover(each, depth).passages for each in trajectories]
        more["recall"] = recall_at([each.question for each in trajectories], found, range(1, depth + 1))
        rankings = baselines.rank(questions, depth) if baselines else {}
        more["baselines"] = {
            name: _save_baseline(out / BASELINES / name, questions, each, agent.reader, grader, config, settings)
            for name, each in rankings.items()
        }
    _score(trajectories, inputs, mode, grader)
    return save_evaluation(out, trajectories, settings, more)


def _evaluate_reader(
    inputs: RunInputs, mode: Mode, out: Path, server: "Server | None", grader: Grader
) -> dict[str, Any]:
    """No policy takes part: the reader answers from the question's own hits, or from memory."""
    config, client, questions = inputs.config, inputs.client, inputs.val_questions
    if mode == "rag" and not client:
        raise UserError(f"--mode rag needs a retriever, and {config.multi_turn.tool_config_path} has no search tool")
    reader, count = open_reader(config), config.reader.passages
    assert reader
    queries = [each.as_query for each in questions]
    found = timed(lambda: client.search_now(queries, count), client.reranker) if client else None
    episodes = handed_over(questions, found.hits if found else None, count)
    seconds = reader.answer(episodes) + (found.seconds if found else 0.0)
    _score(episodes, inputs, mode, grader)
    settings = _settings(inputs, mode, server, questions) | agent_settings(config, (), resolve_budget(config).scope)
    _note_refused(settings, "reader", reader.lost_options)
    _note_grader(settings, grader, config)
    return save_evaluation(out, episodes, settings, {"seconds": seconds / len(questions)})


def _save_baseline(
    out: Path,
    questions: Sequence[Question],
    found: Rankings,
    reader: Reader,
    grader: Grader,
    config: Config,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """As an evaluation of its own, so that `compare` and the report take it like any other."""
    episodes = handed_over(questions, found.hits, config.reader.passages)
    seconds = (reader.answer(episodes) + found.seconds) / len(questions)
    grader(episodes)
    score_exact_match(episodes)
    recall = recall_at(questions, found.hits, range(1, max(RANKED, config.reader.passages) + 1))
    own = {"mode": "rag", "baseline": out.name, "episodes": len(questions)}
    summary = save_evaluation(out, episodes, settings | own, {"seconds": seconds, "recall": recall})
    return {key: value for key, value in summary.items() if key not in ("settings", "by_source", "causes")}


def _require_most_grades(summary: dict[str, Any], config: Config) -> None:
    """The unfinished episodes stay, so that the same command scores them again without sampling."""
    for name in GRADES:
        if summary.get(f"{name}_failures", 0) > config.reward_model.max_failure_share * summary["settings"]["episodes"]:
            raise RewardFailure(
                f"too many answers have no {name} score: fix the cause above and run the same command, "
                "or raise reward_model.max_failure_share"
            )


def _score(episodes: Sequence[Episode], inputs: RunInputs, mode: Mode, grader: Grader) -> None:
    grader(episodes)
    for problem in describe_failed_grades(episodes):
        say(f"warning: {problem}")
    score_exact_match(episodes)
    if mode != "direct" and inputs.config.trainer.diagnose:
        diagnose(episodes, inputs.client)


def _settings(inputs: RunInputs, mode: Mode, server: "Server | None", questions: Sequence[Question]) -> dict[str, Any]:
    config = inputs.config
    return {
        "model": str(server or config.actor_rollout_ref.model.path),
        "data": list(config.data.val_files),
        "count": len(questions),
        "episodes": len(questions),
        "mode": mode,
        "seed": config.trainer.seed,
        "retriever_fingerprint": inputs.client.fingerprint if inputs.client else None,
        "reader.model": agent_settings(config, (), "")["reader.model"],
    }


def _note_grader(settings: dict[str, Any], grader: Grader, config: Config) -> None:
    """These are no part of what a resumed evaluation must match, since they act on finished episodes."""
    used = {"judge.": bool(grader.judge), "custom_reward_function.": CUSTOM in config.scorers.values()}
    sections = tuple(section for section, is_used in used.items() if is_used)
    settings |= {key: value for key, value in flat_settings(config).items() if key.startswith(sections)}
    if grader.judge:
        settings["judge.identity"] = grader.judge.model.identity
        _note_refused(settings, "judge", grader.judge.model.lost_options)


def _note_refused(settings: dict[str, Any], role: str, options: Sequence[str]) -> None:
    if options:
        settings.setdefault("refused_options", {})[role] = list(options)


def save_evaluation(
    out: Path, trajectories: Sequence[Episode], settings: dict[str, Any], more: dict[str, Any] | None = None
) -> dict[str, Any]:
    sources: dict[str, dict[str, Any]] = {
        name: summarize(each) | {"causes": cause_shares(each)} for name, each in by_source(trajectories).items()
    }
    summary = {
        "format_version": SUMMARY_VERSION,
        **summarize(trajectories),
        "mean_em_of_sources": fmean(each["em"] for each in sources.values()),
        "mean_published_em_of_sources": fmean(each["published_em"] for each in sources.values()),
        "causes": cause_shares(trajectories),
        **(more or {}),
        "by_source": sources,
        "settings": settings,
    }
    (out / SUMMARY).unlink(missing_ok=True)  # it must never describe another evaluation's episodes
    write_jsonl(out / EPISODES, (episode_to_json(trajectory) for trajectory in trajectories))
    write_json(out / SUMMARY, summary)
    return summary


def _refuse_another(out: Path, settings: dict[str, Any]) -> None:
    before = read_summary(out)["settings"] if (out / SUMMARY).exists() else {}
    for key in ("model", "mode", "data", "reader.model"):
        if before and before.get(key) != settings[key]:
            raise UserError(
                f"{out} holds an evaluation with the {key} {before.get(key)}: choose another --out, or delete it"
            )


def _identity(config: Config, settings: dict[str, Any], questions: Sequence[Question]) -> dict[str, Any]:
    weights = sorted(Path(locate_model(config.actor_rollout_ref.model.path)).glob("*.safetensors"))
    asked = [(each.id, each.text, each.golden_answers, each.prompt, each.history) for each in questions]
    return {
        **{key: value for key, value in settings.items() if key not in ("retriever.timeout", "retriever.retries")},
        "questions": short_digest(asked),
        "weights": short_digest([(str(file), file.stat().st_mtime_ns) for file in weights]),
    }


class _Journal:
    """Finished episodes, appended as they come, under a line that says which evaluation they belong to."""

    def __init__(self, file: Path, identity: dict[str, Any], config: Config) -> None:
        self._file = file
        header = {"format_version": SUMMARY_VERSION, "evaluation": identity}
        first, *lines = (file.read_bytes() if file.exists() else b"").split(b"\n")
        if lines[1:]:
            self._refuse_another(first, json.loads(encode_json(identity)))
        found = []
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # a kill can leave half a line
                found.append(episode_from_json(json.loads(line), file))
        copies = config.actor_rollout_ref.rollout.val_kwargs.n
        self.episodes = [each for group in grouped(found) if len(group) == copies for each in group]
        write_jsonl(file, [header, *(episode_to_json(each) for each in self.episodes)])
        if self.episodes:
            say(f"resuming from {len(self.episodes)} finished episodes")

    def add(self, group: Sequence[Episode]) -> None:
        try:
            with self._file.open("ab") as stream:
                stream.write(b"".join(encode_json(episode_to_json(each)) + b"\n" for each in group))
        except OSError as error:
            raise UserError(f"cannot write {self._file} ({error}): free some space, and run the same command") from None

    def _refuse_another(self, header: bytes, now: dict[str, Any]) -> None:
        """A setting that only this release has is no difference."""
        try:
            saved = json.loads(header)
            if saved["format_version"] > SUMMARY_VERSION:
                raise NewerFormat(self._file)
            changed = [key for key, value in saved["evaluation"].items() if now.get(key) != value]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{self._file} is damaged: delete it, and the evaluation starts again") from None
        if changed:
            raise UserError(
                f"{self._file} is from an evaluation with other settings ({changed[0]}): "
                "choose another --out, or delete it"
            )
