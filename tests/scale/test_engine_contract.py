"""What every engine must do: the native one, SGLang's client on a stand-in, and vLLM's on a real server."""

import asyncio
import copy
from contextlib import closing

import pytest
import torch

from search_r1.builder import build_agent
from search_r1.selftest.random_models import save_random_model
from verl.engine import GREEDY, Finish, Request, Sampling
from verl.episodes.grammar import Grammar
from verl.models.token_models import Row
from verl.preflight.inputs import RunInputs
from verl.trainer.ppo.losses import supervised_loss
from verl.workers.rollout.native import NativeEngine
from verl.workers.rollout.relay import Relay

from support.runs import A, configure

TRAINING = Sampling(temperature=0.6, top_p=0.95)
TOP_1 = Sampling(0.6, top_k=1)
PROMPT = tuple(range(40, 200))  # long enough to be in a server's prefix cache


@pytest.fixture(scope="module", params=["native", "sglang", pytest.param("vllm", marks=pytest.mark.vllm)])
def agent(request, tmp_path_factory):
    model = save_random_model(
        tmp_path_factory.mktemp("model"), model_type="qwen2", head_dim=32, hidden_size=128, spare_rows=62
    )
    settings = [f"{A}.rollout.name={request.param}", f"{A}.rollout.temperature=0.6", "data.max_prompt_length=900"]
    if request.param != "native":
        settings += [
            f"{A}.rollout.python={request.getfixturevalue(request.param + '_python')}",
            f"{A}.rollout.enforce_eager=true",
        ]
        settings += [f"{A}.rollout.weight_update=reload"]  # which works on a CPU too, as this model's head is untied
    agent = build_agent(RunInputs(configure(model, *settings), [], [], None))
    with closing(agent.actor_rollout):
        yield agent


def generate(agent, *requests):
    async def everything(engine):
        return await asyncio.gather(*map(engine.generate, requests))

    with agent.actor_rollout.sampling() as engine:
        return asyncio.run(everything(engine))


def gap(agent, completion):
    ids = [*PROMPT, *completion.ids]
    (trainer,) = agent.workers.compute_log_prob([Row(ids, range(len(PROMPT), len(ids)))])
    return float((trainer - torch.tensor(completion.log_probs)).abs().max())


def test_log_probabilities_are_the_trainers_under_temperature_and_top_p(agent):
    completions = generate(agent, *(Request(PROMPT, TRAINING, 20, seed, seed) for seed in range(4)))
    assert len({tuple(completion.ids) for completion in completions}) > 1
    assert max(gap(agent, completion) for completion in completions) < 1e-3


def test_an_interrupted_turn_keeps_its_tokens_and_goes_on_under_the_next_weights(agent):
    relay, request = Relay(interruptible=True), Request(PROMPT, TRAINING, 90, 1, 0)
    ids = [*PROMPT, *range(10, 40)]

    async def run():
        with agent.actor_rollout.sampling() as engine:
            await relay.resume(engine)
            turn = asyncio.create_task(relay.generate(request))
            await asyncio.sleep(0)
            while isinstance(engine, NativeEngine) and not engine.runner.computed_tokens:
                await asyncio.sleep(0)
            await relay.pause()
        assert not turn.done()
        before = copy.deepcopy(agent.workers.learners["actor"].model)
        agent.workers.update(
            "actor", [Row(ids, range(1, len(ids)), {"weights": torch.ones(189)})], supervised_loss, 1e-3
        )
        with agent.actor_rollout.sampling() as engine:
            await relay.resume(engine)
            return await turn, before

    version = agent.workers.actor_version()
    completion, before = asyncio.run(run())
    ((done, next_version),) = completion.resumed
    assert (completion.version, next_version) == (version, version + 1) and 0 < done < len(completion.ids)
    row = Row([*PROMPT, *completion.ids], range(len(PROMPT), len(PROMPT) + len(completion.ids)))
    old, (new,) = before([row])["log_probs"].detach(), agent.workers.compute_log_prob([row])
    assert (old - new).abs().max() > 0.1
    expected = torch.cat([old[:done], new[done:]])
    torch.testing.assert_close(torch.tensor(completion.log_probs), expected, atol=1e-3, rtol=0)


def test_a_seed_fixes_the_tokens(agent):
    first, second = generate(agent, *(Request(PROMPT, TRAINING, 20, 2**62, episode) for episode in range(2)))
    assert first.ids == second.ids


def test_greedy_decoding_is_top_1_and_runs_to_the_limit(agent):
    greedy, top_1 = generate(agent, Request(PROMPT, GREEDY, 18, 0, 0), Request(PROMPT, TOP_1, 18, 1, 1))
    assert (greedy.ids, len(greedy.ids), greedy.finish) == (top_1.ids, 18, Finish.LENGTH)


def test_a_stop_string_over_two_tokens_ends_the_turn_and_stays_in_it(agent):
    (free,) = generate(agent, Request(PROMPT, TRAINING, 200, 3, 0))
    texts = {at: agent.tokenizer.decode(free.ids[at - 2 : at]) for at in range(4, len(free.ids))}
    new = [at for at, text in texts.items() if text not in agent.tokenizer.decode(free.ids[: at - 1])]
    end = next(at for at in new if len(texts[at]) == 2 and texts[at].isascii())
    streamed = []
    (stopped,) = generate(agent, Request(PROMPT, TRAINING, 200, 3, 0, (texts[end],), streamed.append))
    assert (stopped.ids, streamed, stopped.finish) == (free.ids[:end], free.ids[:end], Finish.STOP_STRING)


def test_a_stop_string_that_is_mere_text_does_not_end_the_turn(agent):
    (free,) = generate(agent, Request(PROMPT, TOP_1, 60, 0, 0))
    stop = next(text for token in free.ids[:-1] if (text := agent.tokenizer.decode([token])).isascii() and text)
    reasoning = Grammar(("search",), "think", "information", is_native=True, opening="<think>")
    stopped, whole = generate(
        agent, Request(PROMPT, TOP_1, 60, 0, 0, (stop,)), Request(PROMPT, TOP_1, 60, 0, 1, (stop,), grammar=reasoning)
    )
    assert len(stopped.ids) < len(free.ids) and (whole.ids, whole.finish) == (free.ids, free.finish)
    assert gap(agent, whole) < 1e-3


def test_after_an_update_it_has_the_new_weights_and_keeps_the_end_token(agent):
    (before,) = generate(agent, Request(PROMPT, TRAINING, 20, 0, 0))
    wanted = [70, 71, *agent.tokenizer.end_ids]
    row = Row([*PROMPT, *wanted], range(len(PROMPT), len(PROMPT) + 3), {"weights": torch.ones(3)})
    for _ in range(20):
        agent.workers.update("actor", [row], supervised_loss, 3e-3)
    after, sampled = generate(agent, Request(PROMPT, GREEDY, 20, 0, 0), Request(PROMPT, TRAINING, 20, 0, 1))
    assert gap(agent, before) > 0.1
    assert (after.ids, after.finish) == (wanted, Finish.END_TOKEN)
    assert gap(agent, sampled) < 1e-3
