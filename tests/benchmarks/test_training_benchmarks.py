"""Every benchmark of training and sampling, at a tiny size. No time is judged."""

import json
import re

import pytest

from support.models import save_tiny_judge
from support.serving import ROOT
from support.two_hop_task import TwoHopTask

pytestmark = pytest.mark.slow

BRIEFLY = "warm_start.epochs=1", "data.train_data_num=200", "trainer.total_training_steps=5"


@pytest.fixture(scope="module")
def workload(small_data, small_model, tmp_path_factory):
    places = "--data", small_data / "wikiqa", "--work", tmp_path_factory.mktemp("work"), "--model", small_model
    return *places, "--questions", 1, "--repeats", 1, "--dtype", "float32"


def test_every_benchmark_has_a_tiny_form():
    tests = "".join(file.read_text() for file in ROOT.glob("tests/benchmarks/test_*.py"))
    commands = [file.stem for file in ROOT.glob("benchmarks/*.py") if "__main__" in file.read_text()]
    assert [name for name in commands if not re.search(rf'\(\s*"(benchmarks/)?{name}(\.py)?"', tests)] == []


def test_step(results, workload):
    (result,) = results("step", *workload, "--losses", "kl", "--trl-micro-batch", 1, "--cold", "--live", "--json")
    norms = result["kl"]["replayed_grad_norms"]
    assert norms["ours"] == pytest.approx(norms["trl"], rel=1e-3) and result["kl"]["replayed_speedup"] > 0


def test_sampling(results, workload):
    (result,) = results("sampling", *workload, "--continuous-batching")
    assert [len(each) for each in result["seconds"].values()] == [1, 1, 1]


def test_threads(results):
    idle, busy = results("threads", "--layers", 1, "--repeats", 1, "--patience", 3)
    assert [each["machine"] for each in (idle, busy)] == ["idle", "busy"]
    assert len(busy["median_seconds"]) == 4 and busy["median_seconds"]["one thread"] > 0


def test_determinism(results, workload):
    assert [each["longest_search_s"] for each in results("determinism", *workload)] == [0, 2]


def test_seper(results, workload, tmp_path):
    (result,) = results("seper", *workload, "--entailment", save_tiny_judge(tmp_path / "judge"))
    assert result["batches"][0]["episodes"] == 5


def test_seper_quality(results, small_data, small_model, run, tmp_path):
    judge = save_tiny_judge(tmp_path / "judge")
    models = "--generator", small_model, "--entailment", judge
    beliefs = results("seper_quality", "--data", small_data / "wikiqa", "--questions", 2, *models)
    assert [each["belief"] for each in beliefs] == ["soft", "hard", "likelihood"]
    seper = "enabled=true", f"entailment_model={judge}", "max_new_tokens=4", "num_generations=2"
    folder = run(*(f"reward_model.seper_config.{each}" for each in seper), steps=1)
    assert results("seper_quality", "--run", folder, "--seeds", 1)[0]["groups"] > 0


def test_driver(results, small_data):
    (result,) = results("driver", "--data", small_data / "wikiqa", "--questions", 4, "--json")
    assert (result["episodes"], result["searches"]) == (20, 40) and result["bytes_sent"] < 100e6 * 4 / 512 * 2


def test_memory(results, tiny_model):
    assert results("memory", tiny_model)[0]["estimated_gb"] > 0.5


def test_loop_latency(results, tiny_model):
    (result,) = results("loop_latency", tiny_model, "--tokens", 300, "--repeats", 1)
    assert result["prompt_tokens"] == 300 and result["longest_wait_ms"] > 0


def test_algorithms(script):
    table = script("benchmarks/algorithms.py", "--only", "grpo_passk", "--only=--config-name=dapo", *BRIEFLY)
    assert len(table.splitlines()) == 5


def test_asynchronous(results, warm_model):
    sizes = "--warm", warm_model, "--seeds", 0, "--delay", 0.01, "--modes", "sync", "colocate_async"
    sync, colocated = results("asynchronous", "data.train_batch_size=4", *BRIEFLY, *sizes)
    assert sync["score"] > 0 and colocated["async/staleness_mean"] > 0


def test_asynchronous_kills(results, warm_model):
    (result,) = results("asynchronous_kills", "--warm", warm_model, "--kills", 1)
    assert result == {"endings": {"driver, colocate_async: exit -9": 1}, "last_exit": 0, "lost": 0, "repeated": 0}


def test_collapse(results):
    assert results("collapse", *BRIEFLY, "--seeds", 0, "--healthy", 0)[0]["run"] == "unguarded"


def test_exploration(results):
    assert len(results("exploration", *BRIEFLY, "--seeds", 0, "--only", "shuffled turn rewards")) == 2


def test_learning_seeds(results):
    assert [each["algorithm"] for each in results("learning_seeds", *BRIEFLY, "--seeds", 0)] == ["grpo", "ppo"]


def test_distillation(results):
    (scores,) = results("distillation", *BRIEFLY, "--seeds", 0, "--no-episodes")
    assert {"teacher", "forward_kl_topk", "itself"} < scores.keys()


def test_branching(script, tmp_path):
    task = TwoHopTask(tmp_path / "task")
    files = "--model", task.warm_start(0, "warm_start.epochs=2"), "--questions", task.train
    result = json.loads(
        script("benchmarks/branching.py", *files, "--rounds", 2, *task.settings("data.train_batch_size=3"))
    )
    assert all(each["branched"]["distinct_turns"] > each["plain"]["distinct_turns"] for each in result["rounds"])


def test_chat(results, colour_task, warm_model):
    own = [each for each in colour_task.settings() if not each.startswith(("data.train", "trainer."))]
    (result,) = results(
        "chat", "--model", warm_model, "--questions", colour_task.train, "--clients", 2, "--rounds", 1, *own
    )
    assert result["rounds"][0]["many"]["tokens_written"] > 0


def test_diagnosis(script, small_data, small_model, tmp_path):
    files = "--data", small_data / "wikiqa", "--model", small_model, "--out", tmp_path / "out"
    assert sum(json.loads(script("benchmarks/diagnosis.py", *files, "--limit", 2))["failures"].values()) == 2


def test_long_episodes(results, small_data, small_model):
    sizes = "--searches", 2, 12
    short, long, _ = results("long_episodes", "--data", small_data / "wikiqa", "--model", small_model, *sizes)
    assert short["segments"] == 1 < long["segments"] and long["episode_tokens"] > 1024


def test_long_learning(results):
    sizes = "data.train_data_num=8", "warm_start.epochs=1", "trainer.total_training_steps=1", "data.val_data_num=4"
    (result,) = results("long_learning", *sizes, "--seeds", 0, "--cases", "first_hop/summary")
    assert result["warm_start"].keys() == result["rl"].keys() == {"em", "all_hops"}
