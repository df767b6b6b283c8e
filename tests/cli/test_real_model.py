"""The quick start as a newcomer runs it, with the real default model."""

import json
from statistics import fmean

import pytest

from search_r1 import Assistant
from search_r1.cli.main import main
from verl.data.dataset import load_questions, sample_questions
from verl.utils.reward_score.qa_em import exact_match

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quickstart")
    main(["quickstart", "--out", str(folder)])
    return folder


def answerable_em(summary):
    return fmean(summary["by_source"][f"encyclopedia_{hops}_hop"]["em"] for hops in ("one", "two"))


def test_rl_earns_the_quick_starts_score(out):
    direct, warm, rl = (
        json.loads((out / "eval" / stage / "summary.json").read_text()) for stage in ("direct", "warm_start", "rl")
    )
    assert rl["count"] == 120 and answerable_em(direct) <= 0.05
    assert answerable_em(rl) >= max(0.8, answerable_em(warm) + 0.2)
    assert rl["abstained_on_unanswerable"] >= 0.8 and rl["abstained_on_answerable"] <= 0.05
    assert rl["evidence_recall"] >= warm["evidence_recall"] + 0.2


def test_a_question_scores_the_same_wherever_it_stands_in_a_conversation(out):
    questions = sample_questions(load_questions([out / "data" / "val.parquet"], split="test"), 20, seed=0)
    with Assistant(out / "model") as assistant:
        alone, together = [assistant.ask(each.text) for each in questions], []
        for each in questions:
            together.append(assistant.ask(each.text, together))
    first, later = (
        sum(exact_match(reply.answer, each.golden_answers) for reply, each in zip(replies, questions, strict=True))
        for replies in (alone, together)
    )
    print(f"of 20 questions, {first:g} are right alone, and {later:g} in one conversation")
    assert first >= 12 and abs(first - later) <= 1
