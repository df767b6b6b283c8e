"""What the quick start prints at its end."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

from search_r1.analysis.scores import compare
from search_r1.cli.analysis_commands import table
from verl.utils.run_folder import read_log
from verl.utils.saved_episodes import EPISODES, METRICS, read_episode_file, read_summary

_STAGES = {"direct": "no search (final model)", "warm_start": "search, after warm start", "rl": "search, after RL"}


def print_summary(out: Path, val_questions: Path, report: Path) -> None:
    summaries = {stage: read_summary(out / "eval" / stage) for stage in _STAGES}
    print(f"\n{_table(summaries)}\n")

    before, after = (read_episode_file(out / "eval" / stage / EPISODES) for stage in ("warm_start", "rl"))
    change, steps = compare(before, after), read_log(out / "run" / METRICS)
    print(
        f"RL gained {len(change['gained'])} questions and lost {len(change['lost'])}, against the warm start.", end=" "
    )
    with_signal = sum(step.get("critic/groups_with_advantage", 0) > 0 for step in steps)
    print(f"{with_signal} of its {steps[-1]['step']} steps had non-zero advantages.\n" if steps else "\n")

    sample = next((episode for episode in after if episode.reward), after[0])
    lines = [f"Question: {sample.question.text}", *filter(str.strip, sample.transcript().splitlines())]
    print("The first episode with a right answer:" if sample.reward else "The first episode (none was right):")
    print(textwrap.indent("\n".join(lines), "    "), end="\n\n")

    model = shlex.quote(str(out / "model"))
    rag = [
        "--questions",
        val_questions,
        "--mode",
        "rag",
        "--out",
        out / "eval" / "rag",
        "--limit",
        summaries["rl"]["count"],
    ]
    print(f"The report is {report}. Ask your own question:\n    search-r1 ask --model {model}")
    print(f"Next, compare it with one fixed retrieval:\n    search-r1 eval --model {model} {shlex.join(map(str, rag))}")


def _table(summaries: dict[str, Any]) -> str:
    sources = list(summaries["rl"]["by_source"])
    rows = [[f"exact match, {summaries['rl']['count']} questions", "all", *sources]]
    for stage, label in _STAGES.items():
        scores = [summaries[stage], *(summaries[stage]["by_source"].get(source) for source in sources)]
        rows.append([label, *(f"{score['em']:.3f}" if score else "-" for score in scores)])
    return table(rows)
