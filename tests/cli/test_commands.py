import json
import os
import re
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from data_preprocess.encyclopedia import write_encyclopedia
from retrieval.rankers.index import build_index
from search_r1.builder import build_agent
from search_r1.cli.main import main
from search_r1.cli.quickstart_recipe import recipe
from search_r1.warm_start.demonstrations import collect_demonstrations
from verl.config import load_config
from verl.preflight.inputs import check_inputs

from support.runs import A, configure, read_rows

ROOT = Path(__file__).parents[2]
FLOAT32 = f"{A}.model.dtype=float32"


def search_r1(*arguments):
    main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def checkpoint(colour_task, warm_model, tmp_path_factory):
    validation = [
        f"data.val_files={colour_task.held_out}",
        "data.val_data_num=30",
        f"{A}.rollout.val_kwargs.do_sample=false",
    ]
    return colour_task.reinforce(
        warm_model, "grpo", 0, tmp_path_factory.mktemp("run"), "trainer.total_training_steps=8", *validation
    )


def test_eval_takes_its_settings_from_the_checkpoint_and_repeats_validation(checkpoint, colour_task, tmp_path):
    search_r1(
        "eval", "--model", checkpoint, "--questions", colour_task.held_out, "--limit", 30, "--out", tmp_path, FLOAT32
    )
    validated = read_rows(checkpoint.parent / "trajectories" / "val_step_000008.jsonl")
    evaluated = read_rows(tmp_path / "trajectories.jsonl")
    in_a_run = {"step": None, "spans": None, "episodes_in_step": None}  # a span holds the version of the weights
    assert [row | in_a_run for row in validated] == [row | in_a_run for row in evaluated]
    assert any(turn["calls"] for row in validated for turn in row["turns"])

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["em"] == summary["by_source"]["nq"]["em"] == sum(row["reward"] for row in evaluated) / 30
    traced = {
        "model": str(checkpoint),
        "data": [str(colour_task.held_out)],
        "retriever.index": str(colour_task.index),
        "retriever.topk": 1,
        "max_turns": 2,
        "agent.prompt_template": "{question}",
        "decoding": {"temperature": 0, "top_p": 1, "top_k": -1},
        "count": 30,
    }
    assert {key: summary["settings"][key] for key in traced} == traced


@pytest.mark.parametrize("mode", ["rag", "direct"])
def test_a_baseline_never_searches_and_only_rag_sees_passages(checkpoint, colour_task, tmp_path, mode):
    arguments = ["--model", checkpoint, "--questions", colour_task.held_out, "--limit", 5, "--mode", mode]
    prompts = ["agent.direct_prompt={question}", "agent.rag_prompt={question}{context}"]
    search_r1("eval", *arguments, "--out", tmp_path, *prompts)
    for row in read_rows(tmp_path / "trajectories.jsonl"):
        assert not any(call["executed"] for turn in row["turns"] for call in turn["calls"])
        assert row["golden_answers"][0] in row["context"]["shown"] if mode == "rag" else row["context"] is None
        assert (row["tokens"]["prompt"] > 20) == (mode == "rag")


def test_the_encyclopedia_asks_about_unseen_entities_and_its_searches_find_the_answers(tiny_model, tmp_path):
    files = write_encyclopedia(tmp_path)
    train, val = read_rows(files.train), read_rows(files.val)
    kinds = Counter(row["data_source"].removeprefix("encyclopedia_") for row in val)
    assert kinds == {"one_hop": 45, "two_hop": 45, "no_entry": 30}
    assert not any("metadata" in row for row in (*train, *val))
    names = [set(re.findall(r"(?<= )[A-Z][a-z]+", "\n".join(row["question"] for row in rows))) for rows in (train, val)]
    assert len(names[1]) == len(val) and not names[0] & names[1]
    assert len(names[1] - set(re.findall(r"\w+", files.corpus.read_text()))) == kinds["no_entry"]

    build_index(files.corpus, tmp_path / "index")
    settings = f"data.train_files={files.train}", f"retriever.index={tmp_path / 'index'}", "retriever.topk=1"
    config = configure(tiny_model, *settings, "warm_start.queries=confirmed", "warm_start.demonstrations=100")
    inputs = check_inputs(config, train=True, validate=False, search=True)
    demonstrations = collect_demonstrations(build_agent(inputs), inputs.train_questions[:100], config)
    assert len(demonstrations) >= 98
    assert all(each.answer in each.executed_calls[-1].shown for each in demonstrations)
    assert sum(len(each.searches) == 2 for each in demonstrations) >= 40


def test_demonstrations_that_do_not_fit_a_turn_name_the_key(colour_task, warm_model, tmp_path, capsys):
    files = "--model", warm_model, "--questions", colour_task.held_out, "--index", colour_task.index
    with pytest.raises(SystemExit, match="2"):
        search_r1("warm-start", *files, "--out", tmp_path, "data.max_response_length=16")
    assert "data.max_response_length" in capsys.readouterr().err


def test_the_quick_start_leaves_its_folders_continues_and_names_a_command_that_works(
    colour_task, warm_model, tmp_path, capsys
):
    files = ["--corpus", colour_task.index.with_suffix(".jsonl"), "--questions", colour_task.train]
    files += ["--val-questions", colour_task.held_out]
    small = ["agent.prompt_template={question}", "data.max_response_length=64", "warm_start.demonstrations=8"]
    small += ["trainer.total_training_steps=2", "data.val_data_num=9"]
    command = ["quickstart", "--out", tmp_path, "--model", warm_model, *files, *small]
    search_r1(*command)
    first = capsys.readouterr()
    assert "should take about" in first.err.splitlines()[0]
    assert re.search(r"from \S+ \(eval/warm_start\) to \S+ \(eval/rl\)", (tmp_path / "report.html").read_text())
    assert all((tmp_path / name).is_dir() for name in ("index", "run", "model", "eval/direct", "eval/warm_start"))
    score = json.loads((tmp_path / "eval" / "rl" / "summary.json").read_text())["em"]
    assert re.search(rf"after RL +{score:.3f}", first.out)

    search_r1(*command)
    again = capsys.readouterr()
    assert again.out == first.out and "Training" not in again.err
    search_r1(*shlex.split(first.out.splitlines()[-1])[1:])
    with pytest.raises(SystemExit):
        search_r1(*command, "retriever.topk=2")
    assert "differs in retriever.topk" in capsys.readouterr().err

    assert "Before RL:" in first.out and "After RL:" in first.out
    longer = next(line for line in first.out.splitlines() if "search-r1 train" in line)
    search_r1(*shlex.split(longer)[1:], "trainer.total_training_steps=3")
    assert read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["step"] == 3


def test_the_quick_start_falls_back_to_whole_episodes_where_the_settings_cannot_branch(tmp_path):
    assert load_config(defaults=recipe(tmp_path, True, [])).branches
    rloo = ["algorithm.adv_estimator=rloo"]
    config = load_config(rloo, defaults=recipe(tmp_path, True, rloo))
    assert not config.branches and config.actor_rollout_ref.rollout.n_agent == 5


@pytest.fixture(scope="module")
def launched_retriever(shared_data, tmp_path_factory):
    variables = {
        "CORPUS": shared_data / "formats/corpora/search_r1.jsonl",
        "INDEX_DIR": tmp_path_factory.mktemp("index"),
    }
    command = ["bash", ROOT / "retrieval_launch.sh", "--port", "0"]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
        finally:
            server.terminate()


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.slow
def test_the_launch_scripts_train_on_search_r1s_parquet(
    launched_retriever, shared_data, tiny_model, tmp_path, algorithm
):
    questions = shared_data / "formats" / "questions" / "search_r1_nq.parquet"
    settings = [f"data.train_files={questions}", f"data.val_files={questions}", f"retriever.url={launched_retriever}"]
    settings += [f"{A}.model.path={tiny_model}", "data.train_batch_size=2", "data.val_data_num=2"]
    settings += ["data.max_response_length=16", "trainer.total_training_steps=2"]
    subprocess.run(["bash", ROOT / f"train_{algorithm}.sh", *settings], cwd=tmp_path, check=True)
    metrics = read_rows(tmp_path / "verl_checkpoints" / f"search-r1-{algorithm}" / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [0, 1, 2]
    assert ("critic/vf_loss" if algorithm == "ppo" else "actor/kl_loss") in metrics[-1]


def test_eval_warns_of_another_retriever_or_topk(checkpoint, colour_task, tmp_path, capsys):
    arguments = "eval", "--model", checkpoint, "--questions", colour_task.held_out, "--limit", 1, "--out", tmp_path
    search_r1(*arguments, "--index", shutil.copytree(colour_task.index, tmp_path / "copy"))
    assert "was trained with" not in capsys.readouterr().err
    search_r1(*arguments, "--index", colour_task.empty_index, "retriever.topk=2")
    said = capsys.readouterr().err
    assert "was trained with the retriever" in said and "retriever.topk=1, and now gets 2" in said
