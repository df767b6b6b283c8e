"""The quick start as a newcomer runs it, with the real default model."""

import json

import pytest

from search_r1.cli.main import main

from support.runs import read_rows


@pytest.mark.slow
def test_a_real_model_learns_to_search_the_encyclopedia(tmp_path):
    main(["quickstart", "--out", str(tmp_path)])
    scores = {stage: json.loads((tmp_path / "eval" / stage / "summary.json").read_text()) for stage in ("direct", "rl")}
    assert scores["rl"]["count"] >= 60
    assert scores["rl"]["em"] >= 0.6
    assert scores["direct"]["em"] <= 0.05
    assert sum(step["critic/groups_with_advantage"] > 0 for step in read_rows(tmp_path / "run" / "metrics.jsonl")) >= 3
