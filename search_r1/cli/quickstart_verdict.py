"""What the quick start prints after it has trained a searcher: whether it beat plain retrieval, and what to serve."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from search_r1.cli.analysis_commands import table
from verl.config import Config
from verl.runs.saved_episodes import EPISODES, read_episode_file, read_summary
from verl.utils.reward_score.qa_em import answer_score, shows_answer

_PLAIN = "plain retrieval"
_SIGNIFICANCE = 0.05


class Way(NamedTuple):
    """One way to find passages, and how it did."""

    name: str
    found: list[bool]  # for each question, whether its passages hold the answer
    exact_match: float
    seconds: float | None
    flags: list[str]  # of `serve`


def print_verdict(out: Path, config: Config, has_own_questions: bool, report: Path) -> None:
    ways, passages = _ways(out, config), config.reader.passages
    print(f"\n{_table(ways, passages)}\n")
    if not has_own_questions:
        print("These questions were written as the training ones were, which favours the searcher.", end=" ")
        print("A few of your own are a better test: see --val-questions.")
    words, best = verdict(ways)
    print(f"{words}\nThe report is {report}.")
    searcher = ways[-1]
    common = ["--index", str(out / "index"), "--topk", str(passages)]
    if best is not searcher:
        print(f"Serve {best.name}:\n    {shlex.join(['search-r1', 'serve', *common, *best.flags])}")
    print(f"{'Serve the searcher' if best is searcher else 'To try the searcher anyway'}, over HTTP or over MCP:")
    for command in ("serve", "mcp"):
        print(f"    {shlex.join(['search-r1', command, *common, *searcher.flags])}")


def verdict(ways: Sequence[Way]) -> tuple[str, Way]:
    """The first is plain retrieval, which holds unless another beats it beyond chance. The last is the searcher."""
    plain, searcher = ways[0], ways[-1]
    best = max([plain, *(way for way in ways if _beats(way, plain))], key=lambda way: sum(way.found))
    won, lost = _won_and_lost(searcher, plain)
    if _beats(searcher, plain):
        words = f"The searcher beat {_PLAIN}." + (
            "" if best is searcher else " But a cheaper way did at least as well."
        )
    elif won > lost:
        words = f"The searcher did not clearly beat {_PLAIN}: {won} questions won and {lost} lost may be chance."
    else:
        words = f"The searcher did not beat {_PLAIN}."
    return f"{words} Recommended: {best.name}.", best


def _ways(out: Path, config: Config) -> list[Way]:
    """The cheapest first."""
    scores = out / "eval" / "searcher"
    reranker, scored = config.retriever.reranker or config.baselines.reranker, read_summary(scores)["baselines"]
    reranked = ["--reranker", str(reranker), "--candidates", str(config.baselines.candidates)]
    baselines = {
        "plain": (_PLAIN, []),
        "second_hop": ("retrieval with an untrained second hop", ["--second-hop"]),
        "reranked": ("reranked retrieval", reranked),
        "reranked_second_hop": ("reranked retrieval with that hop", [*reranked, "--second-hop"]),
    }
    return [
        *(_way(scores / "baselines" / key, *baselines[key]) for key in baselines if key in scored),
        _way(scores, "the searcher", ["--searcher", str(out / "model")]),
    ]


def _way(folder: Path, name: str, flags: list[str]) -> Way:
    """No passage shows a yes or a no, so there the reader's answer stands for it."""
    episodes, summary = read_episode_file(folder / EPISODES), read_summary(folder)
    found = [bool(answer_score(each) if shows_answer(each) is None else shows_answer(each)) for each in episodes]
    return Way(name, found, summary["em"], summary["seconds"], flags)


def _won_and_lost(way: Way, other: Way) -> tuple[int, int]:
    pairs = list(zip(way.found, other.found, strict=True))
    return pairs.count((True, False)), pairs.count((False, True))


def _beats(way: Way, other: Way) -> bool:
    """By a one-sided sign test, which unlike a bootstrap holds for a handful of questions."""
    won, lost = _won_and_lost(way, other)
    return bool(sum(math.comb(won + lost, each) for each in range(lost + 1)) / 2 ** (won + lost) < _SIGNIFICANCE)


def _table(ways: Sequence[Way], passages: int) -> str:
    head = f"{len(ways[0].found)} questions, {passages} passages each"
    rows = [[head, "answer found", "won", "lost", "reader's exact match", "seconds"]]
    for way in ways:
        changes = map(str, _won_and_lost(way, ways[0])) if way is not ways[0] else ("-", "-")
        seconds = f"{way.seconds:.2f}" if way.seconds else "-"
        rows.append([way.name, f"{fmean(way.found):.3f}", *changes, f"{way.exact_match:.3f}", seconds])
    return table(rows)
