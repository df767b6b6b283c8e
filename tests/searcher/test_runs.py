"""A tiny searcher and a tiny reader, from training to serving."""

import asyncio
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from mcp import Client, StdioServerParameters

from retrieval.client import connect
from retrieval.files import write_jsonl
from retrieval.rankers.index import build_index
from retrieval.rankers.rerank import Reranker
from search_r1 import Assistant
from search_r1.cli.main import main
from verl.frozen.reader import open_reader
from verl.runs.cached_reranker import CachedReranker
from verl.runs.saved_episodes import read_episode_file, read_summary
from verl.utils.reward_manager import RewardManager

from support.loopback import loopback_only
from support.models import save_tiny_judge
from support.runs import A, assert_same_run, configure, read_rows
from support.serving import CLI, found_ids, server_process

FLOAT32 = f"{A}.model.dtype=float32"
BY_THE_READER = [f"reward_model.handover.{each}" for each in ("answer=0", "gold_passage=0", "reader=1")]
SMALL = "data.train_batch_size=4", "trainer.total_training_steps=2"


def evaluate(model, task, out, *more):
    main(
        [
            "eval",
            "--model",
            model,
            "--questions",
            str(task.held_out),
            "--limit",
            "12",
            "--out",
            str(out),
            FLOAT32,
            *more,
        ]
    )
    return read_summary(out), read_episode_file(out / "trajectories.jsonl")


@pytest.fixture(scope="module")
def evaluated(trained, task, tmp_path_factory):
    out = tmp_path_factory.mktemp("scores")
    return out, *evaluate(
        trained, task, out, f"baselines.reranker={save_tiny_judge(out.with_name('reranker'), ['score'])}"
    )


def test_eval_scores_every_baseline_with_the_same_reader_and_the_report_plots_them(evaluated, trained, task, tmp_path):
    out, summary, episodes = evaluated
    assert list(summary["baselines"]) == ["plain", "second_hop", "reranked", "reranked_second_hop"]
    assert all(each["seconds"] > 0 and each["reader_tokens"] > 0 for each in (summary, *summary["baselines"].values()))
    assert summary["recall"]["answer_recall@2"] == summary["evidence_recall"] > 0
    assert all(each.reward for each in episodes if f"is {each.question.golden_answers[0]}." in str(each.handover))
    for name, settings in {"plain": [], "second_hop": ["retriever.second_hop=true"]}.items():
        _, rag = evaluate(trained, task, tmp_path / name, "--mode", "rag", *settings)
        baseline = read_episode_file(out / "baselines" / name / "trajectories.jsonl")
        assert [each.handover for each in rag] == [each.handover for each in baseline]
    direct, closed_book = evaluate(trained, task, tmp_path / "direct", "--mode", "direct")
    assert direct["evidence_recall"] == 0 and all(each.answer is not None for each in closed_book)
    main(["compare", str(out / "baselines" / "plain"), str(out)])
    main(["report", str(out)])
    assert (out / "report.html").read_text(encoding="utf-8").count('"answer_recall@10"') >= 5
    assert not list(out.glob("unfinished*"))


def test_a_reranker_orders_the_questions_own_hits_alone_and_its_scores_are_kept(trained, task, tmp_path, monkeypatch):
    reranker, asked, scores = save_tiny_judge(tmp_path / "reranker", ["score"]), [], Reranker.scores
    plain, pairs = Reranker(str(reranker)), [("Who?", "Ada."), ("Why?", "For no reason at all."), ("Who?", "Ada.")]
    assert CachedReranker(str(reranker), None).scores(pairs) == pytest.approx(plain.scores(pairs), abs=1e-5)
    monkeypatch.setattr(Reranker, "scores", lambda own, pairs: asked.extend(pairs) or scores(own, pairs))
    settings = f"retriever.reranker={reranker}", f"reader.cache={tmp_path / 'cache'}", "trainer.diagnose=false"
    _, episodes = evaluate(trained, task, tmp_path / "first", *settings)
    summary, again = evaluate(trained, task, tmp_path / "again", *settings)
    assert any(each.searches for each in episodes) and len(asked) == len(set(asked))
    assert {query for query, _ in asked} == {each.question.text for each in episodes}
    assert [each.handover for each in again] == [each.handover for each in episodes]
    assert summary["baselines"]["reranked"]["seconds"] > 0


def test_eval_retriever_gives_evals_recall(evaluated, trained, task, capsys):
    questions = "--questions", str(task.held_out), "--limit", "12", "--k", "1", "2"
    main(["eval-retriever", "--index", str(task.index), "--searcher", trained, *questions, "--json", FLOAT32])
    scores, summary = json.loads(capsys.readouterr().out), evaluated[1]
    for own, expected in ((scores, summary), (scores["baselines"]["second_hop"], summary["baselines"]["second_hop"])):
        assert all(own[name] == expected["recall"][name] for name in ("answer_recall@1", "answer_recall@2"))


def test_the_reader_answers_for_ask_and_for_an_agent_that_has_its_own_answer(
    evaluated, trained, task, warm_model, colour_task, tmp_path
):
    with Assistant(trained, settings=[FLOAT32]) as assistant:
        for episode in evaluated[2][:4]:
            reply = assistant.ask(episode.question.text)
            assert (reply.answer, set(reply.sources)) == (episode.answer, set(episode.handover.passages))
    reader = f"reader.model={task.reader}", "reader.prompt={question}{context}", "reader.max_tokens=2"
    _, episodes = evaluate(str(warm_model), colour_task, tmp_path, *colour_task.settings(*reader))
    assert all(each.answer == each.handover.answer for each in episodes)
    assert any(each.answer != each.turns[-1].answer for each in episodes)


def test_the_served_searcher_gives_evals_passages_and_a_trainer_steps_on_it(evaluated, trained, task, run):
    episodes = evaluated[2]
    with server_process(*CLI, "serve", "--index", task.index, "--searcher", trained, FLOAT32) as server:
        with ThreadPoolExecutor(6) as pool:
            found = list(pool.map(lambda each: found_ids(server.url, each.question.text, topk=2), episodes))
        assert found == [[hit.id for hit in each.handover.passages] for each in episodes]
        too_long = f"{episodes[0].question.text} {'why ' * 200}"
        assert found_ids(server.url, too_long, topk=20) == [episodes[0].context.passages[0].id]
        health = httpx.get(server.url.replace("retrieve", "health"), trust_env=False).json()
        assert (health["questions"], health["fallbacks"]) == (13, 1 + sum(each.handover.fell_back for each in episodes))
        folder = run("retriever.index=null", f"retriever.url={server.url}", steps=1)
    trained_on = read_episode_file(folder / "trajectories" / "train_step_000001.jsonl")
    assert {hit.score for each in trained_on for call in each.searches for hit in call.passages} == {1.0}


def search_over_mcp(server, question):
    async def search():
        async with Client(server) as client:
            return (await client.call_tool("search", {"query": question, "topk": 2})).structured_content["result"]

    return [each["id"] for each in asyncio.run(search())]


def test_an_assistant_reaches_an_index_over_http_and_gets_no_deleted_passage(task, evaluated, tmp_path):
    episode = evaluated[2][0]
    rows = [{"id": "a", "contents": "A fox."}, {"id": "b", "contents": "A fox and a dog."}]
    rows += read_rows(task.index / "passages" / "passages.jsonl")
    write_jsonl(corpus := tmp_path / "corpus.jsonl", rows)
    build_index(corpus, index := tmp_path / "index")
    with server_process(*CLI, "mcp", "--index", index) as server:
        assert search_over_mcp(server.url, episode.question.text) == [episode.context.passages[0].id]
        assert search_over_mcp(server.url, "fox") == ["a", "b"]
        write_jsonl(corpus, rows[1:])
        build_index(corpus, index)
        assert search_over_mcp(server.url, "fox") == ["b"]


@pytest.mark.slow
def test_an_assistant_reaches_the_searcher_over_standard_input(trained, evaluated, request):
    episode = max(evaluated[2], key=lambda each: len(each.handover.passages))
    command = {"command": sys.executable, "args": [*CLI, "mcp", "--searcher", trained, FLOAT32]}
    server = StdioServerParameters(**command, cwd=request.config.rootpath)
    assert search_over_mcp(server, episode.question.text) == [hit.id for hit in episode.handover.passages]


@pytest.mark.parametrize("algorithm", ["branching", "grpo", "ppo"])
def test_a_resumed_run_is_bit_identical(task, warm, tmp_path, algorithm):
    settings = *SMALL, *BY_THE_READER, "trainer.critic_warmup=0"
    task.reinforce(warm, algorithm, 0, tmp_path / "whole", *settings)
    for steps in (1, 2):
        task.reinforce(warm, algorithm, 0, tmp_path / "parts", *settings, f"trainer.total_training_steps={steps}")
    assert_same_run(tmp_path / "parts", tmp_path / "whole", 2)
    assert any(row["actor/grad_norm"] for row in read_rows(tmp_path / "whole" / "metrics.jsonl"))


def test_gold_passages_alone_train_and_validate(task, warm, tmp_path):
    client, rows = connect(index=task.index), read_rows(task.held_out)[:24]
    for row in rows:
        (hits,) = client.search_now([task._links.get(row["id"], [row["id"]])[-1]], 2)
        row |= {"golden_answers": [], "metadata": {"gold_passage_ids": [hit.id for hit in hits]}}
    files = {"train": rows[:16], "val": rows[16:]}
    for split, own in files.items():
        write_jsonl(tmp_path / f"{split}.jsonl", own)
    settings = [f"data.{split}_files={tmp_path / split}.jsonl" for split in files]
    task.reinforce(warm, "branching", 0, tmp_path / "run", *SMALL, *settings, "reader.model=null")
    last = read_rows(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["val/gold_recall"] >= 0.5 and "val/reward" in last and "val/test_score" not in last
    assert any(row["actor/grad_norm"] for row in read_rows(tmp_path / "run" / "metrics.jsonl"))


@pytest.mark.slow
@loopback_only()
def test_two_workers_take_the_same_step(task, warm, tmp_path):
    norms = []
    for workers in (1, 2):
        task.reinforce(warm, "branching", 0, tmp_path / str(workers), *SMALL, f"trainer.n_gpus_per_node={workers}")
        norms.append(read_rows(tmp_path / str(workers) / "metrics.jsonl")[0]["actor/grad_norm"])
    assert norms[0] > 0 and norms[1] == pytest.approx(norms[0], rel=1e-3)


@pytest.mark.slow
def test_the_readers_reward_alone_teaches_the_second_hop_and_a_shuffled_one_does_not(task, warm, tmp_path):
    recipe = "algorithm.branching.merge_duplicates=false", "data.recycle_share=0", f"{A}.actor.optim.lr=1e-3"
    # Most early queries fail, so a high cost from the start would only teach it never to search.
    cost = "reward_model.handover.search=[[45,-0.02],[55,-0.3]]"
    settings = *BY_THE_READER, *recipe, cost, "trainer.total_training_steps=90"
    config, randomness = configure(warm, *task.settings(*settings)), random.Random(0)
    reader = open_reader(config)

    def shuffled(cases):
        """Real answers, handed to the wrong passages."""
        replies = reader.read(cases)
        return randomness.sample(replies, len(replies))

    before = task.skills(warm)
    after = task.skills(task.reinforce(warm, "branching", 0, tmp_path / "real", *settings))
    control = task.reinforce(
        warm, "branching", 0, tmp_path / "shuffled", *settings, reward_fn=RewardManager(config, read=shuffled)
    )
    control = task.skills(control)
    assert before["asks_for_the_friend"] < 0.35 and control["asks_for_the_friend"] < 0.35
    assert after["asks_for_the_friend"] > 0.7 and after["em"] > control["em"] + 0.2
