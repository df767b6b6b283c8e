import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from retrieval.files import write_jsonl
from search_r1.builder import build_agent
from verl.config import load_config, resolve_budget
from verl.engine import GREEDY
from verl.episodes.question import Question
from verl.episodes.segment import Author
from verl.episodes.trajectory import Episode
from verl.models import token_models
from verl.models.loading import hidden_states
from verl.models.packing import PassLimit, pass_limit, split_into_passes, tokens_per_pass
from verl.preflight.inputs import RunInputs
from verl.protocol import DataProto
from verl.trainer.main_ppo import train
from verl.trainer.ppo.metrics import StepState
from verl.trainer.ppo.updates import Updater

from support.runs import MADE_UP_LOG_PROBS, A, configure, read_rows
from support.scripted import index_of


def measure(tokens):
    command = [sys.executable, "-m", "support.long_trajectory", str(tokens)]
    return json.loads(subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(
    "tokens", [pytest.param(7680, marks=pytest.mark.slow), pytest.param(30720, marks=pytest.mark.full_size)]
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
def test_a_long_trajectory_samples_and_trains_in_little_memory(tokens):
    short, long = measure(3000), measure(tokens)
    print(short, long)
    assert long["tokens"] == tokens and long["policy_tokens"] >= 20_000 * tokens / 30720
    assert long["actor/grad_norm"] > 0 and long["actor/sampler_gap"] < 1e-3
    assert long["peak_bytes"] < 6e9
    assert long["largest_tensor_bytes"] <= 512e6
    # One float for each pair of tokens would already be 43 kB for each further token.
    assert long["peak_tensor_bytes"] - short["peak_tensor_bytes"] <= 20e3 * (tokens - 3000)


@pytest.mark.parametrize(
    ("response", "model_length", "token_budget"),
    [(4096, 8192, 8000), (20480, 32768, 23000), (20480, 32768, 16000), (30720, 32768, 23000)],
)
@pytest.mark.slow
def test_long_settings_are_accepted_and_train(tiny_model, tmp_path, response, model_length, token_budget):
    write_jsonl(tmp_path / "questions.jsonl", [{"question": "Where?", "golden_answers": ["Paris"]}] * 2)
    budgets = [f"{A}.actor.ppo", "critic.ppo", "critic.forward", f"{A}.ref.log_prob", f"{A}.rollout.log_prob"]
    settings = [f"{owner}_max_token_len_per_gpu={token_budget}" for owner in budgets]
    settings += ["data.max_prompt_length=2048", f"data.max_response_length={response}", "max_turns=1"]
    settings += [f"{A}.rollout.max_model_len={model_length}", f"{A}.actor.use_dynamic_bsz=true"]
    settings += [f"data.train_files={tmp_path / 'questions.jsonl'}", f"retriever.index={index_of(tmp_path)}"]
    config = configure(tiny_model, *settings, "trainer.total_training_steps=1", f"trainer.default_local_dir={tmp_path}")
    assert resolve_budget(config).room(2048, 2048).tokens == response
    train(config)
    (metrics,) = read_rows(tmp_path / "metrics.jsonl")
    assert metrics["actor/grad_norm"] > 0 and metrics["actor/skipped_updates"] == metrics["critic/skipped_updates"] == 0


@pytest.mark.parametrize("response", [4096, 20480, 30720])
def test_a_preset_has_room_for_all_its_searches(response):
    config = load_config([f"--config-name=response_{response}"])
    budget = resolve_budget(config)
    assert (budget.room(2048, 2048).tokens, config.retriever.topk) == (response, 5)
    assert budget.searches >= 5 and budget.searches * (budget.observation_tokens + 200) < response


def test_a_row_over_the_token_budget_goes_alone_and_uncut():
    rows = [[1] * 4, [2] * 50, [3] * 4, [4] * 4]
    assert list(split_into_passes(rows, PassLimit(tokens=10))) == [[0], [1], [2, 3]]


def test_on_a_gpu_a_pass_gathers_the_keys_of_at_most_eight_times_its_tokens():
    rows = [[0] * 49 + [number] for number in range(40)]
    for device, sizes in [("cuda", [16, 16, 8]), ("cpu", [40])]:
        assert list(map(len, split_into_passes(rows, pass_limit(100, None, "key", torch.device(device))))) == sizes


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ("data.filter_overlong_prompts=true", None),
        ("data.truncation=left", "9" * 27),
        ("data.truncation=right", "<|im_start|>user\n" + "0" * 21),
        ("data.truncation=middle", "<|im_start|>user\n" + "0" * 14 + "9" * 7),
    ],
)
def test_an_overlong_prompt_is_left_out_or_cut(tiny_model, capsys, setting, kept):
    config = configure(tiny_model, "agent.prompt_template={question}", "data.max_start_length=40", setting)
    questions = [Question("short", "Why?", ("a",), "nq"), Question("long", "0" * 50 + "9" * 50, ("a",), "nq")]
    agent = build_agent(RunInputs(config, questions, [], None))
    prompts = agent.manager.make_prompts(agent.train_questions, GREEDY, 0).trajectories
    texts = [
        agent.tokenizer.decode(each.segment.ids).removesuffix("<|im_end|>\n<|im_start|>assistant\n") for each in prompts
    ]
    assert texts == ["<|im_start|>user\nWhy?", *([kept] if kept else [])]
    assert "1 of 2 prompts are over 40 tokens (question long" in capsys.readouterr().err


def test_rows_over_the_default_budget_still_share_their_prefix():
    rows = [[1] * 1100 + [ending] * 3 for ending in range(5)]
    assert list(tokens_per_pass(rows, pass_limit(None, None, "key", torch.device("cpu")))) == [1115]
    assert list(tokens_per_pass(rows, pass_limit(1024, None, "key", torch.device("cpu")))) == [1103] * 5


def test_rows_with_little_in_common_do_not_stretch_a_pass():
    rows = [[1] * 50 + [2] * 950, [1] * 50 + [3] * 200]
    assert list(tokens_per_pass(rows, pass_limit(None, None, "key", torch.device("cpu")))) == [1000, 250]


def test_each_token_budget_bounds_its_own_pass(tiny_model, monkeypatch):
    budgets = {f"{A}.rollout.log_prob": 600, f"{A}.ref.log_prob": 400, "critic.forward": 300, "critic.ppo": 200}
    settings = [f"{owner}_max_token_len_per_gpu={size}" for owner, size in (budgets | {f"{A}.actor.ppo": 50}).items()]
    config = configure(
        tiny_model, *settings, MADE_UP_LOG_PROBS, f"{A}.actor.use_dynamic_bsz=true", f"{A}.actor.ppo_micro_batch_size=1"
    )
    agent = build_agent(RunInputs(config, [], [], None), learn=True)
    data, step_state, passes = DataProto([]), StepState(1, 0), []
    for group in range(12):
        data.trajectories.append(Episode(Question("q", "?", ("a",), "nq"), group))
        data.trajectories[-1].segment.append(Author.PROMPT, [group] * 100)
        data.trajectories[-1].segment.append(Author.POLICY, [1], [0.0])

    def counted(model, layout):
        passes.append(len(layout.ids))
        return hidden_states(model, layout)

    monkeypatch.setattr(token_models, "hidden_states", counted)
    learning = Updater(config, agent.budget, agent.workers, total_steps=1)
    for phase in (learning.compute_advantages, learning.update_critic, learning.update_actor):
        phase(data, step_state)
    assert passes == [size for size in [*budgets.values(), 100] for _ in range(1200 // size)]
