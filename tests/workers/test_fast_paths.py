"""Each fast path gives the plain results, and one that does not is switched off before a run uses it."""

import json

import pytest
import torch
from hypothesis import given, settings, strategies

from search_r1.builder import build_agent
from search_r1.cli.main import main
from search_r1.selftest.random_models import model_config
from verl.engine import Sampling
from verl.errors import WorkerFailure
from verl.models import compiled_layers
from verl.models.fast_paths import FastPaths
from verl.preflight.inputs import RunInputs
from verl.workers import fast_path_check
from verl.workers.comparison import Comparison, Errors
from verl.workers.rollout import decoder, paged_attention, sampler
from verl.workers.rollout.graphs import bucket

from support import gpu_stand_ins
from support.engines import make_engine, run_episodes
from support.families import TUNED
from support.loopback import loopback_only
from support.runs import A, assert_same_run, configure, read_rows
from support.serving import CLI, run_python

pytestmark = pytest.mark.slow  # Triton's interpreter and the compiler take their time

CPU = torch.device("cpu")
GPU_PATHS = FastPaths(varlen=True, paged=True, graphs=True)
ROUNDING = Errors(1e-4, 1e-4, 1e-4)
REAL_KERNEL = paged_attention.paged_attention
WRONG_KERNELS = {
    "misses the newest key": lambda q, store, table, rows, at, *rest: REAL_KERNEL(q, store, table, rows, at - 1, *rest),
    "scales by 1% more": lambda *own: REAL_KERNEL(*own[:5], 1.01 * own[5], *own[6:]),
    "gives NaN": lambda query, *_: query * torch.nan,
    "fails": lambda *_: 1 / 0,
}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


def workers_of(model, *more):
    return build_agent(RunInputs(configure(model, f"{A}.model.fast_paths=true", *more), [], [], None)).workers


@settings(max_examples=6)
@given(
    prompts=strategies.lists(
        strategies.lists(strategies.integers(0, 1), min_size=1, max_size=9), min_size=2, max_size=4
    ),
    cache_tokens=strategies.integers(18, 50),
    max_sequences=strategies.integers(1, 3),
    prefill_tokens=strategies.integers(1, 12),
)
def test_the_gpus_engine_samples_the_plain_tokens(tiny_model, prompts, cache_tokens, max_sequences, prefill_tokens):
    sampling = Sampling(1.0, top_p=0.9)
    expected = run_episodes(make_engine(tiny_model), prompts, sampling, tokens=3)
    with pytest.MonkeyPatch.context() as patch:
        gpu_stand_ins.install(patch)
        patch.setattr(decoder, "_FIRST_TABLE_WIDTH", 4)  # so that the table has to grow
        patch.setattr(sampler, "_LIKELY_TOKENS_WITHOUT_WAITING", 140)  # so that some nuclei are wider
        engine = make_engine(tiny_model, "cpu", cache_tokens, max_sequences, prefill_tokens, GPU_PATHS)
        actual = run_episodes(engine, prompts, sampling, tokens=3)
    for (ids, _, log_probs), (plain_ids, _, plain_log_probs) in zip(actual, expected, strict=True):
        assert ids == plain_ids and log_probs == pytest.approx(plain_log_probs, abs=1e-4)


def test_prefill_waits_for_a_single_token_that_it_shares(tiny_model, monkeypatch):
    prompts = [[1], [1, 2, 3], [1, 2, 3, 4]]  # the first and the last are one token each, in the plan of the second
    expected = run_episodes(make_engine(tiny_model), prompts, turns=1, tokens=2)
    gpu_stand_ins.install(monkeypatch)
    actual = run_episodes(make_engine(tiny_model, fast=GPU_PATHS), prompts, turns=1, tokens=2)
    for (_, _, log_probs), (_, _, plain) in zip(actual, expected, strict=True):
        assert log_probs == pytest.approx(plain, abs=1e-4)


def test_a_graph_is_at_most_half_again_as_large_as_a_large_batch():
    assert all(count <= bucket(count) <= 1.5 * count for count in range(11, 1025))
    assert len(set(map(bucket, range(1, 257)))) == 12


@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_windows_and_caps_reach_the_gpus_kernels(family, monkeypatch):
    gpu_stand_ins.install(monkeypatch, flash_attn=True)
    comparison = Comparison(model_config(family, vocab_size=99, eos_token_id=0, **TUNED[family]), CPU, 30)
    assert comparison.errors(torch.float32, GPU_PATHS, samples=True, learns=True).beyond(ROUNDING) is None


def test_a_right_kernel_is_taken_and_one_key_turns_it_off(tiny_model, no_compiler):
    state = torch.get_rng_state()
    assert workers_of(tiny_model).fast == FastPaths(paged=True)
    assert torch.equal(state, torch.get_rng_state())
    assert workers_of(tiny_model, f"{A}.model.fast_paths=false").fast == FastPaths()


@pytest.mark.parametrize("fault", WRONG_KERNELS)
def test_a_wrong_kernel_is_switched_off_at_start_up(tiny_model, no_compiler, monkeypatch, capsys, fault):
    monkeypatch.setattr(paged_attention, "paged_attention", WRONG_KERNELS[fault])
    assert workers_of(tiny_model).fast == FastPaths()
    assert "warning: the fast path paged is switched off" in capsys.readouterr().err


def test_a_wrong_backward_pass_is_switched_off_and_the_other_paths_stay(tiny_model, monkeypatch, capsys):
    gpu_stand_ins.install(monkeypatch)

    def with_no_gradient_for_some_keys(query, key, *rest, **options):
        return gpu_stand_ins.varlen_attn(query, torch.cat([key[:-9], key[-9:].detach()]), *rest, **options)

    monkeypatch.setattr("verl.models.varlen_attention.varlen_attn", with_no_gradient_for_some_keys)
    monkeypatch.setattr(fast_path_check, "obstacles", lambda *_: dict.fromkeys(GPU_PATHS.names))
    assert workers_of(tiny_model).fast == FastPaths(paged=True, graphs=True)
    assert "varlen is switched off, because its gradient error" in capsys.readouterr().err


def test_a_wrong_kernel_fails_the_selftest(no_compiler, monkeypatch, capsys):
    monkeypatch.setattr(paged_attention, "paged_attention", WRONG_KERNELS["misses the newest key"])
    with pytest.raises(SystemExit, match="1"):
        main(["selftest", "--tiny", "--only", "paths", "--json"])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["name"] for row in rows if row["status"] == "FAILED"] == ["paged"]


def test_a_sampler_that_goes_wrong_later_stops_the_run_unsaved(run, monkeypatch, tmp_path):
    logits = decoder.Decoder._logits
    monkeypatch.setattr(decoder.Decoder, "_logits", lambda *own: 0.5 * logits(*own))
    with pytest.raises(WorkerFailure, match=r"at step 1, native.*model\.fast_paths=false"):
        run()
    assert not (tmp_path / "run" / "global_step_1").exists()


def test_a_compiler_that_fails_leaves_a_working_run(tiny_model, monkeypatch, capsys):
    def failing_backend(*_):
        raise OSError("no Python.h")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=failing_backend))
    monkeypatch.setattr(compiled_layers, "_broken", set())
    monkeypatch.setattr(fast_path_check, "obstacles", lambda *_: {"compile": None})
    compiled_layers._compilable.cache_clear()
    try:
        assert workers_of(tiny_model).fast == FastPaths()
    finally:
        compiled_layers._compilable.cache_clear()
    assert "compile is switched off, because it did not compile" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "recompute"), [("gemma2", False), ("qwen3", True)])
def test_compiled_layers_equal_the_plain_ones_with_one_graph_for_all_layers(family, recompute):
    options = TUNED.get(family, {}) | {"num_hidden_layers": 3}
    if "layer_types" in options:
        options["layer_types"] = [*options["layer_types"], "sliding_attention"]
    config = model_config(family, vocab_size=99, eos_token_id=0, **options)
    assert fast_path_check.stand_in(config).num_hidden_layers == 1 + len(set(config.layer_types))
    counters = torch._dynamo.utils.counters
    counters.clear()
    graphs = []
    for longest in (150, 211):
        errors = Comparison(config, CPU, longest, recompute).errors(
            torch.float32, FastPaths(compile=True), samples=True, learns=True
        )
        assert errors.beyond(ROUNDING) is None
        graphs.append(counters["stats"]["unique_graphs"])
    kinds_of_layer = len(set(config.layer_types))
    assert graphs == [2 * kinds_of_layer] * 2 and not counters["graph_break"]


@pytest.mark.parametrize("rank", [0, 4], ids=["whole", "LoRA"])
def test_a_compiled_run_resumes_exactly(run, monkeypatch, rank):
    monkeypatch.setattr(fast_path_check, "obstacles", lambda *_: {"compile": None})
    compiled = f"{A}.model.fast_paths=true", f"{A}.model.dtype=bfloat16", f"{A}.model.lora_rank={rank}"
    compiled += ("trainer.test_freq=1",)
    run(*compiled, steps=1, out="resumed")
    torch._dynamo.reset()
    assert_same_run(run(*compiled, out="resumed"), run(*compiled, out="unbroken"), 2)
    assert not compiled_layers.has_failed_to_compile()


@loopback_only()
def test_compiled_and_recomputed_layers_give_the_same_step_under_fsdp(run, monkeypatch, capfd):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    fast = f"{A}.model.fast_paths=true", f"{A}.model.enable_gradient_checkpointing=true", "trainer.n_gpus_per_node=2"
    (sharded,), (plain,) = (
        read_rows(run(*own, steps=1, out=out) / "metrics.jsonl") for out, own in (("a", fast), ("b", ()))
    )
    assert sharded["actor/grad_norm"] == pytest.approx(plain["actor/grad_norm"], rel=1e-3)
    said = capfd.readouterr().err
    assert (
        "checking the fast paths: compile" in said
        and "compile is switched off" not in said
        and "be compiled" not in said
    )


def test_the_selftests_twin_passes_with_no_network():
    with loopback_only():
        done = run_python(*CLI, "selftest", "--tiny", "--json", TRITON_INTERPRET="")
    assert done.returncode == 0, done.stderr
    rows = {row["name"]: row for row in json.loads(done.stdout)["rows"]}
    passed = {name for name, row in rows.items() if row["status"] == "ok"}
    assert passed == {"float32", "bfloat16", "paged", "compile", "learning", "resuming", "asynchronous"}
    assert 0 < rows["step"]["metrics"]["mfu"] < 1 and rows["step"]["metrics"]["sampler_gap"] < 0.1
    assert rows["transformers' step"]["metrics"]["tokens"] == rows["step"]["metrics"]["tokens"]
