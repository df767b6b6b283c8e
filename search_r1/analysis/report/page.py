"""Putting the data, the charting library and our script into one file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from retrieval.files import atomic_file, require_writable_folder
from search_r1.analysis.causes import CAUSES
from search_r1.analysis.report.changes import changes_of, question_sets
from search_r1.analysis.report.sample import sample_episodes
from search_r1.analysis.report.sources import SeedGroup, by_seed_group, find_sources
from search_r1.analysis.report.verdict import verdict
from search_r1.analysis.seed_groups import differences
from search_r1.pages import fill_page
from verl.console import say
from verl.errors import UserError

_ASSETS = Path(__file__).parent / "assets"
_CURVES = {
    "Reward": "critic/score/mean",
    "Validation, exact match": "val/test_score",
    "Validation, the judge": "val/judge",
    "Validation, your own function": "val/custom",
    "Validation, abstained with no answer to find": "val/abstained_on_unanswerable",
    "Evidence recall": "env/evidence_recall",
    "Validation, evidence recall": "val/evidence_recall",
    "Validation, RAG's recall with as many passages": "val/rag_evidence_recall",
    "Distinct queries a state": "exploration/distinct_queries",
    "Distinct results a state": "exploration/distinct_results",
    "KL from the reference": "kl_divergence",
    "Gradient norm": "actor/grad_norm",
    "Entropy": "actor/entropy",
    "Response length, tokens": "response_length/mean",
    "Searches an episode": "env/number_of_valid_search",
    "Share of questions with an advantage": "critic/groups_with_advantage",
    "Staleness, mean, in optimizer steps": "async/staleness_mean",
    "Staleness, most": "async/staleness_max",
    "Dropped groups": "async/dropped_groups",
    "The learner's idle share": "async/learner_idle_share",
    "The sampler's idle share": "async/sampler_idle_share",
}
_GUARD_ACTIONS = ("rollback", "skip", "stop", "collapse", "baseline")


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    data = report_data(folders)
    for each in data["damage"]:
        say(f"warning: left out of the report: {each}")
    out = out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{out} is no name for a report: give --out one that ends in .html")
    require_writable_folder(out.parent)
    with atomic_file(out) as draft:
        draft.write_bytes(report_page(data))
    return out


def report_data(folders: Sequence[Path], version: str | None = None) -> dict[str, Any]:
    """With a `version`, the page is served, and asks its server for later ones."""
    damage: list[str] = []
    runs, evaluations = find_sources(folders, damage)
    groups = by_seed_group(runs)
    causes = {name: cause.untried_by([run.settings for run in runs]) for name, cause in CAUSES.items()}
    try:
        changes = {run.name: changes_of(run, evaluations) for run in runs}
        episodes, saved = sample_episodes(runs, evaluations, [each for own in changes.values() for each in own])
        return {
            "title": ", ".join(each.resolve().name for each in folders),
            "version": version,
            "damage": damage,
            "verdict": [each._asdict() for each in verdict(runs, evaluations, changes)],
            "causes": {
                name: {"label": each.label, "advice": each.advice, "override": each.override}
                for name, each in causes.items()
            },
            "runs": [_group(group) for group in groups],
            "differences": differences([group.runs[0].settings for group in groups]),
            "evaluations": [
                {"name": each.name, "mode": each.mode, "set": number, **each.summary, "settings": None}
                for number, alike in enumerate(question_sets(evaluations), start=1)
                for each in alike
            ],
            "episodes": episodes,
            "saved_episodes": saved,
        }
    except (KeyError, TypeError) as error:
        raise UserError(
            f"a summary.json under {folders[0]} lacks {error}: name only what `search-r1 eval` wrote"
        ) from None


def report_page(data: Mapping[str, Any]) -> bytes:
    # With no "<" left in it, no text can end the script element that holds the data.
    embedded = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    connects = "'self'" if data["version"] else "'none'"
    return fill_page(_ASSETS / "report.html", data=embedded, connects=connects).encode("utf-8", "backslashreplace")


def _group(group: SeedGroup) -> dict[str, Any]:
    steps = [row for run in group.runs for row in run.steps]
    phases = dict.fromkeys(
        name for row in steps for name in row if name.startswith("timing_s/") and name != "timing_s/step"
    )
    return {
        "name": group.name,
        "curves": {title: _curve(group, metric) for title, metric in _CURVES.items()},
        "causes": {name: _curve(group, f"val/cause/{name}")["points"][:2] for name in CAUSES},
        "seconds": {name.partition("/")[2]: fmean(row.get(name, 0) for row in steps) for name in phases},
        "actions": [
            {"run": run.name} | {key: event.get(key) for key in ("step", "kind", "message")}
            for run in group.runs
            for event in run.events
            if event.get("kind") in _GUARD_ACTIONS
        ],
    }


def _curve(group: SeedGroup, metric: str) -> dict[str, Any]:
    """The steps and the means. Several seeds add their lowest and highest values, and each seed's own curve."""
    band = group.band(metric)
    places = range(3 if group.runs[1:] else 1)
    seeds = [run.series(metric) for run in group.runs] if group.runs[1:] else []
    return {
        "points": [list(band), *(_rounded(values[place] for values in band.values()) for place in places)],
        "seeds": [
            {"label": label, "points": [list(each), _rounded(each.values())]}
            for label, each in zip(group.labels, seeds, strict=False)
        ],
    }


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{each:.5g}") for each in values]
