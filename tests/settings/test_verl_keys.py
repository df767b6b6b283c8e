"""Each of verl's keys acts, has no effect, or is refused with its reason."""

import csv
import json

import pytest
from omegaconf import OmegaConf

from retrieval.files import UserError
from verl.config import load_config
from verl.config.foreign_keys import rule_for
from verl.config.known_keys import is_known
from verl.config.loader import flat_settings
from verl.episodes.question import Question
from verl.episodes.trajectory import Episode
from verl.protocol import DataProto
from verl.trainer.ppo.curriculum import Curriculum
from verl.trainer.ppo.metrics import StepState
from verl.trainer.ppo.step_batch import StepBatch

A = "actor_rollout_ref"


@pytest.fixture
def verls_defaults(shared_data):
    with (shared_data.parent / "reference" / "verl-keys.tsv").open(encoding="utf-8") as file:
        return {row["key"]: row["default"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)}


def test_every_key_has_a_class_and_all_of_verls_defaults_load(verls_defaults, tmp_path):
    assert len(verls_defaults) > 552 and not [key for key in verls_defaults if not is_known(key)]
    tree = OmegaConf.create()
    for key, default in verls_defaults.items():
        if not default.startswith(("(", '"???')):  # paths, and values that follow other keys
            OmegaConf.update(tree, key, json.loads(default))
    OmegaConf.save(tree, tmp_path / "verl.yaml")
    config = load_config([f"--config-path={tmp_path}", "--config-name=verl"])
    assert (config.data.train_batch_size, config.actor_rollout_ref.actor.clip_ratio_c) == (1024, 3)


def test_no_rule_hides_a_key_of_ours():
    assert not [key for key in flat_settings(load_config()) if rule_for(key)]


def test_keys_for_speed_and_logging_change_nothing_and_are_listed():
    overrides = f"""{A}.rollout.enable_chunked_prefill=False
        {A}.rollout.checkpoint_engine.update_weights_bucket_megabytes=512
        +{A}.rollout.engine_kwargs.sglang.attention_backend=triton +{A}.model.override_config.attn_implementation=sdpa
        {A}.actor.use_torch_compile=False {A}.ref.use_torch_compile=False {A}.model.use_liger=True
        {A}.actor.fsdp_config.offload_policy=True {A}.rollout.trace.backend=weave global_profiler.steps=[1,2]
        {A}.actor.checkpoint.save_contents=[model,hf_model] ray_kwargs.ray_init.num_cpus=8 critic.enable=True
        +{A}.model.override_config.attention_dropout=0. {A}.model.tokenizer_path=Qwen/Qwen2.5-3B-Instruct""".split()
    notes = []
    assert load_config(overrides, report=notes.append) == load_config()
    listed = [key for note in notes for key in note.rpartition("): ")[2].split(", ")]
    assert sorted(listed) == sorted(each.lstrip("+").partition("=")[0] for each in overrides)


def test_what_would_change_the_learning_is_refused_with_its_reason():
    reasons = {
        "algorithm.use_pf_ppo=true": "lists the methods",
        f"{A}.actor.optim.optimizer=SGD": "AdamW",
        f"+{A}.actor.optim.override_optimizer_config.eps=1e-15": "AdamW",
        f"{A}.actor.fsdp_config.qat.enable=true": "quantization",
        f"{A}.model.tokenizer_path=another": "tokenizer",
        f"{A}.model.lora.rank=8": "lora_rank",
        f"{A}.rollout.agent.agent_loop_config_path=loops.yaml": "episode loop",
        "algorithm.rollout_correction.loss_type=reinforce": "chooses the loss",
        "reward.reward_model.enable=true": "no reward model",
        "data.custom_cls.path=mine.py": "come from files",
        "critic.enable=false": "GAE needs a critic",
    }
    with pytest.raises(UserError) as error:
        load_config(list(reasons))
    for (setting, reason), line in zip(reasons.items(), str(error.value).splitlines()[1:], strict=True):
        assert setting.lstrip("+").partition("=")[0] in line and reason in line


def test_an_override_mends_a_refused_value():
    assert load_config(["reward_model.enable=true", "reward_model.enable=false"]) == load_config()


def test_verls_names_for_what_we_have_act():
    correction = "algorithm.rollout_correction.rollout_is"
    config = load_config(
        [
            f"{correction}=token",
            f"{correction}_threshold=3",
            f"{A}.actor.optim.clip_grad=0.5",
            "algorithm.kl_penalty=k2",
        ]
    )
    actor = config.actor_rollout_ref.actor
    assert (config.algorithm.rollout_correction.rollout_is_threshold, actor.grad_clip, config.algorithm.kl_penalty) == (
        3,
        0.5,
        "mse",
    )


def test_verls_0_rounds_of_sampling_mean_no_limit():
    config = load_config([f"algorithm.filter_groups.{each}" for each in ("enable=true", "max_num_gen_batches=0")])
    questions = [Question(str(number), "?", ("x",), "nq") for number in range(5)]
    curriculum = Curriculum(load_config(["data.train_batch_size=1"]), questions)
    batch = StepBatch(curriculum, config, StepState(1, 0))
    for (question,), *_ in batch.requests():  # a lone episode is a flat group, so each is replaced
        batch.add(DataProto([Episode(question, 0)]))
    assert len(batch.all_rounds) == 5
