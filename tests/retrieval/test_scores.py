import json
import math

import pytest

from retrieval.files import write_jsonl
from search_r1.cli.main import main


def scores(capsys, *arguments):
    main(["eval-retriever", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_answer_recall_and_gold_recall(tmp_path, city_index, capsys):
    rows = [
        {
            "question": "capital of France",
            "golden_answers": ["Paris"],
            "metadata": {"gold_passage_ids": ["paris", "x"]},
        },
        {"question": "city", "golden_answers": ["rivers"]},
        {"question": "capital of Italy", "golden_answers": ["Ro"]},
    ]
    write_jsonl(tmp_path / "questions.jsonl", rows)
    result = scores(capsys, "--index", city_index, "--questions", tmp_path / "questions.jsonl", "--k", 1, 3)
    assert (result["answer_recall@1"], result["answer_recall@3"], result["gold_recall@3"]) == (1 / 3, 2 / 3, 0.5)


@pytest.mark.parametrize(
    "qrels",
    [
        "1 0 rome 2\n1 0 lyon 1\n1 0 milan 0\n2 0 paris 0\n",
        "query-id\tcorpus-id\tscore\r\n1\trome\t2\r\n1\tlyon\t1\r\n",
    ],
)
def test_graded_ndcg(tmp_path, city_index, capsys, qrels):
    (tmp_path / "qrels").write_text(qrels)
    (tmp_path / "queries.tsv").write_text("id\ttext\n1\tcity\n2\tParis\n")
    flags = "--questions", tmp_path / "queries.tsv", "--qrels", tmp_path / "qrels", "--k", 2, 3
    result = scores(capsys, "--index", city_index, *flags)  # the ranking is milan, rome, lyon
    assert result["ndcg@3"] == pytest.approx((2 / math.log2(3) + 1 / 2) / (2 + 1 / math.log2(3)))
    assert (result["count"], result["recall@2"]) == (1, 0.5)


def test_the_embedded_bm25_on_scifact(tmp_path, shared_data, capsys):
    scifact = shared_data / "scifact"
    main(["index", str(scifact / "corpus.jsonl.gz"), "--out", str(tmp_path / "index")])
    assert capsys.readouterr().out == f"{tmp_path / 'index'}: 5,183 passages\n"
    flags = "--questions", scifact / "queries.jsonl", "--qrels", scifact / "qrels.txt"
    result = scores(capsys, "--index", tmp_path / "index", *flags)
    assert result["count"] == 300
    assert result["ndcg@10"] == pytest.approx(0.684, abs=0.005)
