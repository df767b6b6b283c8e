"""The quick start from documents alone."""

import re
import shlex
import time

import pytest

from retrieval.rankers.index import build_index, read_manifest
from search_r1.cli.arguments import build_parser
from search_r1.cli.main import main
from search_r1.cli.quickstart_verdict import Way, verdict

from support.runs import A, read_rows
from support.serving import CLI, found_ids, server_process
from support.writers import films, word, writer_app

SMALL = f"""{A}.model.dtype=float32 writer.count=16 warm_start.demonstrations=4 data.max_obs_length=200
    data.max_response_length=48 data.max_prompt_length=1024 baselines.reranker=null reader.max_tokens=2""".split()


@pytest.fixture
def command(tmp_path, tiny_model):
    (documents := tmp_path / "documents").mkdir()
    for row in films(12):
        (documents / f"{row['title']}.md").write_text(f"# {row['title']}\n{row['text']}")
    files = "--corpus", documents, "--out", tmp_path / "out", "--model", tiny_model
    return ["quickstart", *map(str, files), "--passage-words", "50", *SMALL, f"reader.model={tiny_model}"]


def test_a_folder_becomes_a_searcher_after_a_useless_writer_and_the_command_resumes(command, run_app, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--writer", run_app(writer_app(lambda prompt: "No")) + "/v1"])
    command += ["--writer", run_app(writer_app()) + "/v1"]
    capsys.readouterr()
    main(command)
    printed, out = capsys.readouterr().out, tmp_path / "out"
    assert read_manifest(out / "index")["conversion"]["passage_words"] == 50
    assert f"{len(read_rows(out / 'data' / 'val.jsonl'))} questions, 2 passages each" in printed
    assert re.search(r"the searcher +\d\.\d{3}", printed) and "favours the searcher" in printed
    assert "did not beat plain retrieval. Recommended: plain retrieval" in printed  # Its weights are random.
    served = [build_parser().parse_args(shlex.split(line)[1:]) for line in re.findall("    search-r1 .*", printed)]
    assert [bool(each.searcher) for each in served] == [False, True, True]

    main(command)
    again = capsys.readouterr()
    assert again.out == printed and "Writing questions" not in again.err and "Training" not in again.err
    with pytest.raises(SystemExit, match="2"):
        main([*command, "writer.count=17"])
    assert "differs in writer.count" in capsys.readouterr().err


def test_one_question_of_ones_own_is_the_test(command, run_app, tmp_path, capsys):
    (own := tmp_path / "own.csv").write_text(f"question,answer\nWho made {word(3)}?,{word(103)} {word(203)}\n")
    main([*command, "--writer", run_app(writer_app()) + "/v1", "--questions", str(own)])
    printed = capsys.readouterr().out
    assert re.search(r"1 questions.*\nplain retrieval +1\.000", printed) and "favours" not in printed
    assert len(read_rows(tmp_path / "out" / "data" / "train.jsonl")) == 16


@pytest.mark.parametrize(
    ("reranked", "searcher", "words", "recommended"),
    [
        (2, 7, "The searcher beat plain retrieval. R", "searcher"),
        (7, 7, "But a cheaper way", "reranked"),
        (2, 5, "3 questions won and 0 lost may be chance", "plain"),
        (8, 1, "did not beat", "reranked"),
    ],
)
def test_only_a_gain_beyond_chance_is_recommended(reranked, searcher, words, recommended):
    found = {"plain": 2, "reranked": reranked, "searcher": searcher}
    said, best = verdict([Way(name, [at < n for at in range(10)], 0, 0, [f"--{name}"]) for name, n in found.items()])
    assert words in said and best.name == recommended


@pytest.mark.slow
def test_a_served_searcher_moves_to_the_updated_index(tiny_model, tmp_path):
    (documents := tmp_path / "documents").mkdir()
    for name in "ab":
        (documents / f"{name}.md").write_text("A fox.")
    build_index(documents, index := tmp_path / "index")
    flags = "--index", index, "--searcher", tiny_model, "--config-name=searcher", f"{A}.model.dtype=float32"
    with server_process(*CLI, "serve", *flags) as server:
        assert found_ids(server.url, "fox") == ["a.md#1", "b.md#1"]
        (documents / "a.md").unlink()
        build_index(documents, index)
        assert any(line.startswith("Now serving") or "former index" in line for line in server.stderr)
        time.sleep(1.5)  # The former engine is closed meanwhile.
        assert found_ids(server.url, "a fox") == ["b.md#1"]
