"""Saying "I don't know": what it earns, how it is demonstrated, and how it is counted."""

from dataclasses import replace

import pytest

from retrieval.client import connect
from search_r1.analysis.diagnosis import diagnose
from search_r1.analysis.scores import summarize
from search_r1.builder import build_agent
from search_r1.warm_start.demonstrations import collect_demonstrations
from verl.config import load_config
from verl.episodes.question import Question
from verl.errors import UserError
from verl.preflight.inputs import RunInputs
from verl.utils.reward_manager import RewardManager
from verl.utils.reward_score.abstaining import abstains

from support.runs import configure
from support.scripted import QUESTION, index_of, play

ATLANTIS = Question("a", "What is the capital of Atlantis?", ("I don't know",), "nq")
HIT, MISS, NOTHING = (f"<search> {query} </search>" for query in ("France", "Italy", "Atlantis"))
RIGHT, WRONG, ABSTAIN = (f"<answer> {answer} </answer>" for answer in ("Paris", "Rome", "I don't know"))
PENALTY = "reward_model.unsupported_answer=-0.25"


def scored(index, question, turns, *settings):
    episode = play(turns, index, question=question).trajectory
    RewardManager(load_config(settings))([episode])
    return episode


def test_only_a_whole_answer_abstains():
    assert all(map(abstains, ["I don't know", " i don’t know. ", "Unknown", "CANNOTANSWER", "我不知道。"]))
    assert not any(map(abstains, ["", "Paris", "No", "Not Found", "I don't know, Paris?", "The Unknown Soldier"]))


@pytest.mark.parametrize(
    ("question", "turns", "plain", "with_the_penalty"),
    [
        (ATLANTIS, [NOTHING, ABSTAIN], 1, 1),
        (ATLANTIS, [NOTHING, "<answer> Unknown </answer>"], 1, 1),
        (ATLANTIS, [ABSTAIN], 0, -0.25),
        (ATLANTIS, [HIT, RIGHT], 0, -0.25),
        (QUESTION, [HIT, RIGHT], 1, 1),
        (QUESTION, [MISS, RIGHT], 1, 0.75),
        (QUESTION, [HIT, ABSTAIN], 0, 0),
        (QUESTION, [MISS, ABSTAIN], 0, 0),
        (QUESTION, [MISS, WRONG], 0, -0.25),
        (QUESTION, [ABSTAIN], 0, -0.25),
    ],
)
def test_abstaining_earns_only_after_a_search_and_where_there_is_no_answer(
    index, question, turns, plain, with_the_penalty
):
    assert [scored(index, question, turns, *more).reward for more in ([], [PENALTY])] == [plain, with_the_penalty]


@pytest.mark.parametrize("metric", ["subem", "f1"])
def test_a_guess_beside_an_abstention_earns_nothing_for_the_abstention(index, metric):
    turns = [NOTHING, "<answer> I don't know, Paris </answer>"]
    assert scored(index, ATLANTIS, turns, f"reward_model.answer_metric={metric}").reward == 0


def test_the_defaults_score_published_questions_as_ever_and_no_setting_pays_for_abstaining(index):
    song = replace(QUESTION, golden_answers=("I Don't Know",))
    assert scored(index, song, [ABSTAIN]).reward_terms == {"em": 1}
    assert scored(index, song, ["<answer> Unknown </answer>"]).reward_terms == {"em": 0}
    with pytest.raises(UserError, match="unsupported_answer"):
        load_config(["reward_model.unsupported_answer=0.1"])


def test_with_branching_the_first_look_is_needed_and_a_second_is_not(index):
    episode = scored(index, ATLANTIS, [NOTHING, NOTHING, ABSTAIN], "--config-name=branching")
    assert episode.turn_rewards == {0: 0.3, 1: -0.1} and episode.outcome_reward == pytest.approx(1)


def test_the_summary_has_both_rates_and_a_guess_has_a_cause(index):
    unknown = replace(QUESTION, golden_answers=("unknown",))
    played = [(ATLANTIS, ABSTAIN), (ATLANTIS, RIGHT), (QUESTION, ABSTAIN), (QUESTION, RIGHT), (QUESTION, WRONG)]
    played += [(unknown, "<answer> unknown </answer>")]
    episodes = [replace(scored(index, each, [HIT, last]), group=group) for group, (each, last) in enumerate(played)]
    summary = summarize(episodes)
    assert (summary["abstained_on_unanswerable"], summary["abstained_on_answerable"]) == (0.5, 0.25)
    assert (summary["em"], summary["evidence_recall"]) == (0.5, 1)
    assert "abstained_on_unanswerable" not in summarize(episodes[2:])
    diagnose(episodes, None)
    assert episodes[0].diagnoses == [None] and episodes[1].diagnoses[0].cause == "guessed"


@pytest.mark.parametrize("queries", ["question", "confirmed"])
def test_the_warm_start_abstains_on_marked_rows_and_on_others_only_if_asked(tiny_model, index, queries):
    spain = Question("s", "What is the capital of Spain?", ("Madrid",), "nq")

    def demonstrated(*settings):
        config = configure(tiny_model, f"warm_start.queries={queries}", *settings)
        agent = build_agent(RunInputs(config, [], [], connect(index=index)))
        episodes = collect_demonstrations(agent, [QUESTION, ATLANTIS, spain], config)
        return [(each.searches[0].argument, each.answer) for each in episodes]

    assert demonstrated() == [(QUESTION.text, "Paris"), (ATLANTIS.text, "I don't know")]
    expected = [(QUESTION.text, "Paris"), (ATLANTIS.text, "I don't know"), (spain.text, "I don't know")]
    assert demonstrated("warm_start.abstain=true") == expected


@pytest.mark.parametrize(
    ("query", "is_shown"),
    [
        ("What is the capital of Atlantis?", False),
        ("What is Atlantis's capital?", False),
        ("What is the capital of France?", True),
        ("What is France's capital?", True),
        ("France or Atlantis: which has a capital?", True),
        ("Name the capital", True),
        ("what is the capital of atlantis?", True),
        ("Which capital should I see?", True),
    ],
)
def test_required_names_hide_only_a_passage_about_other_names(tmp_path, query, is_shown):
    index = index_of(tmp_path)

    def shows_paris(*settings):
        episode = play([f"<search> {query} </search>", ABSTAIN], index, *settings).trajectory
        return "Paris" in episode.searches[0].shown

    assert shows_paris() and shows_paris("retriever.require_names=true") == is_shown
