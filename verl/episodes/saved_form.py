"""An episode as JSON. Only the ids and their log-probabilities are not saved."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from retrieval.passage import Hit
from verl.episodes.question import Question
from verl.episodes.segment import Author, Segment, Span
from verl.episodes.trajectory import Diagnosis, Episode, Handover, StopReason, Trajectory
from verl.episodes.turn import Call, Fault, RunnerUp, Turn
from verl.errors import NewerFormat
from verl.secrets import without_secrets

# Version 2 had no handover, no rewritten contexts, and no size of its step. Version 1 also had no spans, prompt,
# branches, runners-up, RAG's evidence or decoded replies.
FORMAT_VERSION = 3

Json = Mapping[str, Any]


def episode_to_json(episode: Episode, step: int | None = None) -> dict[str, Any]:
    question, handover = episode.question, episode.handover
    return {
        "format_version": FORMAT_VERSION,
        "id": question.id,
        "step": step,
        "group": episode.group,
        "sample": episode.sample,
        "data_source": question.data_source,
        "question": question.text,
        "golden_answers": list(question.golden_answers),
        "ground_truth": question.ground_truth,
        "prompt": question.prompt,
        "history": [list(pair) for pair in question.history],
        "follow_ups": [[each.id, each.text, list(each.golden_answers)] for each in question.follow_ups],
        "extra_info": {
            key: without_secrets(key, value) if key.endswith("_kwargs") else value
            for key, value in question.extra_info.items()
        },
        "context": episode.context and _call_to_json(episode.context),
        "turns": list(map(_turn_to_json, episode.turns)),
        "handover": handover and vars(handover) | {"passages": _hits_to_json(handover.passages)},
        "answer": episode.answer,
        **_result_to_json(episode),
        "diagnoses": [each and each._asdict() for each in episode.diagnoses],
        "rag_evidence": episode.rag_evidence,
        "branches": [
            {"branch": each.number, "turn": _turn_to_json(each.turns[-1]), **_result_to_json(each)}
            for each in episode.branches
        ],
        "exchanges": [_result_to_json(each) for each in episode.exchanges() if each is not episode],
    }


def episode_from_json(row: Json, where: object = "an episode") -> Episode:
    """Raises KeyError, TypeError or ValueError."""
    if row["format_version"] > FORMAT_VERSION:
        raise NewerFormat(where)
    asked = row["id"], row["question"], tuple(row["golden_answers"]), row["data_source"]
    prompt = tuple(row["prompt"]) if row.get("prompt") else None
    question = Question(*asked, prompt, row["extra_info"], row["ground_truth"], tuple(map(tuple, row["history"])))
    handover = row.get("handover")
    episode = Episode(
        question.followed_by(row["follow_ups"]),
        row["group"],
        row["sample"],
        context=row["context"] and _read_call(row["context"]),
        turns=list(map(_read_turn, row["turns"])),
        handover=handover and Handover(**_with_fault(handover | {"passages": _read_hits(handover["passages"])})),
        diagnoses=[each and Diagnosis(**each) for each in row.get("diagnoses", ())],
        rag_evidence=row.get("rag_evidence", []),
    )
    episode.segments = _read_segments(row)
    _read_result(episode, row)
    for saved in row.get("branches", ()):
        branch = episode.fork(saved["branch"])
        branch.turns[len(saved["turn_tokens"]) - 1 :] = [_read_turn(saved["turn"])]
        branch.segments = _read_segments(saved)
        branch.segment.shared = len(branch.segment.spans) - 1
        _read_result(branch, saved)
        episode.branches.append(branch)
    for exchange, saved in zip(episode.exchanges(), row.get("exchanges", ()), strict=False):
        _read_result(exchange, saved)
    return episode


def _result_to_json(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "reward": None if trajectory.reward_failure else trajectory.reward,
        "reward_terms": trajectory.reward_terms,
        "turn_rewards": [trajectory.turn_rewards.get(turn, 0.0) for turn in range(len(trajectory.turns))],
        "rewarded_turns": list(trajectory.turn_rewards),
        "reward_metrics": trajectory.reward_metrics,
        "reward_failure": trajectory.reward_failure,
        "grades": trajectory.grades,
        "stop_reason": trajectory.stop_reason,
        "limit_key": trajectory.limit_key,
        "spans": [[*span[:4], *span.resumed] for span in trajectory.spans],
        "tokens": {author.value: trajectory.tokens_by(author) for author in Author},
        "turn_tokens": [span.end - span.start for span in trajectory.spans if span.author is Author.POLICY],
    }


def _read_result(trajectory: Trajectory, row: Json) -> None:
    trajectory.stop_reason = row["stop_reason"] and StopReason(row["stop_reason"])
    trajectory.limit_key = row.get("limit_key")
    trajectory.reward_terms = row["reward_terms"]
    trajectory.reward = sum(trajectory.reward_terms.values(), 0.0) if row["reward"] is None else row["reward"]
    rewards = row["turn_rewards"]
    rewarded = row.get("rewarded_turns", [turn for turn, reward in enumerate(rewards) if reward])
    trajectory.turn_rewards = {turn: rewards[turn] for turn in rewarded}
    trajectory.reward_metrics = row["reward_metrics"]
    trajectory.reward_failure = row["reward_failure"]
    trajectory.grades = row.get("grades", {})


def _read_segments(row: Json) -> list[Segment]:
    segments = [Segment()]
    for span in _read_spans(row):
        if span.author is Author.CARRIED:
            segments.append(Segment())
        segments[-1].spans.append(span)
    return segments


def _read_spans(row: Json) -> list[Span]:
    if "spans" in row:
        return [
            Span(Author(each[0]), *each[1:4])._replace(resumed=tuple(map(tuple, each[4:]))) for each in row["spans"]
        ]
    # Version 1 saved only counts of tokens. So every length is right, and all replies stand before the first turn.
    counts = [each for each in row["tokens"].items() if each[0] not in (Author.POLICY, Author.CARRIED)]
    counts += [(Author.POLICY, count) for count in row["turn_tokens"]]
    ends = accumulate(count for _, count in counts)
    return [Span(Author(author), end - count, end) for (author, count), end in zip(counts, ends, strict=True)]


def _turn_to_json(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {"calls": list(map(_call_to_json, turn.calls))}


def _read_turn(row: Json) -> Turn:
    turn = Turn(**{**_with_fault(row), "calls": tuple(map(_read_call, row["calls"]))})
    if "decoded" not in row and turn.has_reply and turn.calls and "<tool_call>" in turn.text:
        # Version 1 did not record what the template put around a reply. Nearly all write this.
        replies = "".join(f"\n<tool_response>\n{call.shown}\n</tool_response>\n" for call in turn.calls)
        return replace(turn, decoded=turn.text + replies)
    return turn


def _with_fault(row: Json) -> dict[str, Any]:
    return {**row, "fault": row.get("fault") and Fault(*row["fault"])}


def _call_to_json(call: Call) -> dict[str, Any]:
    return vars(call) | {"passages": _hits_to_json(call.passages), "unshown": _hits_to_json(call.unshown)}


def _read_call(row: Json) -> Call:
    hits = {key: _read_hits(row.get(key, ())) for key in ("passages", "unshown")}
    return Call(**{**row, **hits, "runners_up": tuple(RunnerUp(*each) for each in row.get("runners_up", ()))})


def _hits_to_json(hits: Iterable[Hit]) -> list[dict[str, Any]]:
    return [dict(vars(hit)) for hit in hits]


def _read_hits(rows: Iterable[Json]) -> tuple[Hit, ...]:
    return tuple(Hit(**row) for row in rows)
