"""The tables of searcher_study.py, from the episodes that its evaluations saved."""

from functools import cache
from statistics import fmean

import numpy as np
from stages import markdown

from search_r1.analysis.scores import compare
from verl.episodes.handover import searchers_handover
from verl.runs.saved_episodes import EPISODES, read_episode_file, read_summary
from verl.utils.reward_score.handover import evidence_in
from verl.utils.reward_score.qa_em import answer_score, findable_answers, holds_answer, shows_answer

MULTI_HOP = ("2wikimultihopqa", "hotpotqa", "musique")
BASELINES = ("plain", "second_hop", "reranked", "reranked_second_hop")
RL_ARMS = ("rl_0", "rl_1")
SEARCHERS = ("supervised", *RL_ARMS, "written")
AGENTS = ("agent_supervised", "agent_rl")


def results(scores):
    return "\n\n".join(markdown(table(scores)) for table in (retrieval, changes, searching_again, written, agents))


@cache
def saved_in(folder):
    return read_episode_file(folder / EPISODES)


def episodes(folder, multi_hop=True):
    found = saved_in(folder)
    if not multi_hop:
        return [each for each in found if each.question.data_source not in MULTI_HOP]
    return [each for each in found if each.question.data_source in MULTI_HOP and shows_answer(each) is not None]


def mean(score, own):
    return f"{fmean(map(score, own)):.3f}"


def recall_with_six(episode):
    return evidence_in(episode.question, searchers_handover(episode, 6).passages)["answer"]


def retrieval(scores):
    rows = [["", "Recall, 2", "EM, 2", "Recall, 6", "EM, 6", "Single-hop EM, 2", "Tokens, 2", "Seconds, 2"]]
    for name in (*BASELINES, *SEARCHERS):
        folder = scores / f"{name}_2"
        two, summary = episodes(folder), read_summary(folder)
        cells = [mean(shows_answer, two), mean(answer_score, two)]
        if name in BASELINES:
            cells += [mean(score, episodes(scores / f"{name}_6")) for score in (shows_answer, answer_score)]
        else:
            cells += [mean(recall_with_six, two), ""]
        cost = f"{summary['total_tokens'] + summary['reader_tokens']:.0f}", f"{summary['seconds'] or float('nan'):.2f}"
        rows.append([name, *cells, mean(answer_score, episodes(folder, multi_hop=False)), *cost])
    return rows


def changes(scores):
    def best(passages, multi_hop):
        names = [f"{name}_{passages}" for name in BASELINES]
        return max(names, key=lambda name: fmean(map(answer_score, episodes(scores / name, multi_hop))))

    pairs = [(best(2, True), True), (best(6, True), True), (best(2, False), False), ("supervised_2", True)]
    rows = [["EM with 2 passages", "Against", "Questions", "Change (95% interval)"]]
    for arm in SEARCHERS:
        for other, multi_hop in pairs if arm in RL_ARMS else pairs[:-1]:
            change = compare(episodes(scores / other, multi_hop), episodes(scores / f"{arm}_2", multi_hop))
            cell = "{:+.3f} ({:+.3f} to {:+.3f})".format(change["difference"], *change["interval"])
            rows.append([arm, other, "multi-hop" if multi_hop else "single-hop", cell])
    return rows


def searching_again(scores):
    rows = [["Searches again", "Its first hits lack the answer", "They hold it"]]
    for arm in SEARCHERS:
        searched = {False: [], True: []}
        for each in saved_in(scores / f"{arm}_2"):
            if answers := findable_answers(each.question.golden_answers):
                held = any(holds_answer(hit.contents, answers) for hit in each.context.passages)
                searched[held].append(bool(each.searches))
        rows.append([arm, *(f"{fmean(searched[held] or [float('nan')]):.2f}" for held in (False, True))])
    return rows


def written(scores):
    rows = [["Written questions' share of the gain over", "Recall, 2", "EM, 2"]]
    for baseline in ("plain", "reranked"):
        arms = [episodes(scores / f"{name}_2") for name in (baseline, "written", "supervised")]
        shares = [share_of_gain(*(list(map(score, arm)) for arm in arms)) for score in (shows_answer, answer_score)]
        rows.append([baseline, *shares])
    return rows


def share_of_gain(baseline, written, people):
    """With a 95% interval, from drawing the questions again."""
    gains = np.array([written, people], dtype=float) - np.array(baseline, dtype=float)
    drawn = gains[:, np.random.default_rng(0).integers(len(baseline), size=(2000, len(baseline)))].mean(2)
    if np.quantile(drawn[1], 0.025) <= 0:
        return "people's questions gained no more than chance"
    shares = np.quantile(drawn[0] / np.maximum(drawn[1], 1e-9), [0.025, 0.975])
    return "{:.0%} ({:.0%} to {:.0%})".format(gains[0].mean() / gains[1].mean(), *shares)


def agents(scores):
    return [
        ["The agent that answers", "EM, all"],
        *([arm, f"{read_summary(scores / arm)['em']:.3f}"] for arm in AGENTS),
    ]
