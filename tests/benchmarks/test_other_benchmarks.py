"""The benchmarks of data, retrieval and reports, and the study, at a tiny size. No time is judged."""

import gzip
import json
import runpy
import shutil

import pytest

from retrieval.corpus import read_corpus
from search_r1.cli.main import main

from support.served import said, stand_in
from support.serving import ROOT
from support.writers import films, writer_app

pytestmark = pytest.mark.slow


def test_the_searchers_study(small_data, small_model, run_app, tmp_path, monkeypatch, capsys):
    data, out = tmp_path / "data", tmp_path / "out"
    sizes = "--demonstrations", 4, "--agent-demonstrations", 4, "--count", 4, "--minutes", 0.1, "--steps", 1
    models = "--model", small_model, "--reader", small_model, "--writer", f"{run_app(writer_app())}/v1"
    arguments = "", "--data", data, "--out", out, *sizes, *models, "--reranker", "null", "reader.max_tokens=2"
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("stages.search_r1", lambda *arguments: main(list(map(str, arguments))))

    def study(*more):
        monkeypatch.setattr("sys.argv", list(map(str, (*arguments, *more))))
        runpy.run_path(str(ROOT / "examples" / "searcher_study.py"), run_name="__main__")

    data.mkdir()
    corpus = [*read_corpus(small_data / "wikiqa" / "corpus.jsonl.gz"), *films(8)]
    (data / "corpus.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, corpus)).encode()))
    study("--only", "index", "--only", "questions", "--only", "written")  # No question file exists yet.
    assert (out / "written" / "config.json").exists()

    for file in (small_data / "wikiqa").glob("*.jsonl"):
        shutil.copy(file, data)
    study()
    table = capsys.readouterr().out
    assert all(f"| {row} |" in table for row in ("second_hop", "written", "agent_rl"))
    assert (out / "report.html").exists()

    commands = []
    monkeypatch.setattr("stages.search_r1", lambda command, *_: commands.append(command))
    study()
    assert commands == ["report"] and "| written |" in capsys.readouterr().out


def test_served_searcher(results, tiny_model, colour_task):
    files = "--model", tiny_model, "--questions", colour_task.train, "--index", colour_task.index
    rates = results("served_searcher", *files, "--clients", 2, "--config-name=searcher")
    assert [each["clients"] for each in rates if each["questions_a_second"] > 0] == [1, 2]


def test_prepare(results, small_data, small_model):
    prepared, started = results("prepare", "--data", small_data / "wikiqa", "--sizes", 600, "--model", small_model)
    assert prepared["status"] == 0 and started["trainer_start_s"] > 0


def test_scorers(results, small_data):
    assert results("scorers", "--data", small_data / "wikiqa")[0]["answers_in_gold_passages"]["both"] > 20


def test_judge(results, shared_data, run_app):
    url = run_app(stand_in(lambda body: said("no")))
    (result,) = results("judge", "--data", shared_data / "wikiqa", "--limit", 20, f"judge.model={url}/v1")
    assert result["judge"]["agreement"] == result["em"]["agreement"] == 1 - result["right"] / 20 < 1


def test_readers(results):
    assert len(results("readers", 2, statuses=(0, 1))[0]) == 6  # 1 says that a time was too long


def test_report(results):
    assert results("report", 20)[0]["report_mb"] > 0


def test_documents(results, shared_data):
    (result,) = results("documents", "--data", shared_data, "--questions", 10, "--pages", 2)
    assert result["english"]["pdf"] > 0.5 and result["indexing"][0]["pages"] >= 2


def test_retrieval(results, shared_data):
    _, compared = results("retrieval", "--data", shared_data / "wikiqa", "--sizes", 300, "--repeats", 1)
    assert compared["queries_that_differ_from_exhaustive"] == 0


def test_retrieval_quality(results, small_data):
    assert len(results("retrieval_quality", "--data", small_data)) == 10
