"""Finds out what a checkpoint folder holds, and writes it as a plain model."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification, GenerationConfig

from retrieval.files import UserError, atomic_directory, require_package
from retrieval.models import loading
from verl.model_merger.verl_shards import read_verl_shards
from verl.utils.console import say
from verl.utils.hub import VERL_FIRST_SHARD, latest_checkpoint, locate_model
from verl.utils.tokenizer import Tokenizer

_ADAPTER_CONFIG = "adapter_config.json"


def export(checkpoint: Path, out: Path, base_model: str | None = None) -> None:
    if not checkpoint.is_dir():
        raise UserError(f"{checkpoint} is not a folder: name a run, a global_step_N folder or an adapter")
    if out.is_dir() and os.listdir(out):
        raise UserError(f"{out} is not empty: choose a new folder, or delete it")
    source = latest_checkpoint(checkpoint.parent if checkpoint.name == "state" else checkpoint)
    source = source / "actor" if (source / "actor").is_dir() else source
    with atomic_directory(out) as draft:
        if any(source.glob(VERL_FIRST_SHARD)):
            described = base_model or next(str(each) for each in (source / "huggingface", source) if each.is_dir())
            _from_shards(source, locate_model(described)).save_pretrained(draft)
            Tokenizer.load(described).save(draft)
        elif (source / _ADAPTER_CONFIG).is_file():
            base = locate_model(base_model or _base_of(source))
            with loading(base):
                model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
            _with_adapter(model, source).save_pretrained(draft)
            Tokenizer.load(base).save(draft)
        else:
            # Our workers gather their shards as they save, so the model is already whole.
            for file in Path(locate_model(source)).iterdir():
                if file.is_file():
                    shutil.copyfile(file, draft / file.name)
    say(f"the model is in {out}")


def _from_shards(source: Path, described: str) -> Any:
    weights = read_verl_shards(source)
    has_adapter = any(".lora_" in name for name in weights)
    if has_adapter and not (source / "lora_adapter" / _ADAPTER_CONFIG).is_file():
        raise UserError(f"{source} was trained with LoRA but has no lora_adapter folder: copy it too")
    weights = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): weight
        for name, weight in weights.items()
        if ".lora_" not in name
    }
    with loading(described):
        config = AutoConfig.from_pretrained(described)
        if is_critic := "score.weight" in weights:
            config.num_labels = 1
        auto_class: Any = AutoModelForTokenClassification if is_critic else AutoModelForCausalLM
        model, report = auto_class._model_mapping[type(config)].from_pretrained(
            None, config=config, state_dict=weights, dtype=next(iter(weights.values())).dtype, output_loading_info=True
        )
        if not is_critic and (Path(described) / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(described)
    if report["missing_keys"]:
        raise UserError(f"{source} lacks {min(report['missing_keys'])}: its shards are not of the model {described}")
    return _with_adapter(model, source / "lora_adapter") if has_adapter else model


def _base_of(adapter: Path) -> str:
    try:
        return str(json.loads((adapter / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"].strip())
    except (ValueError, KeyError, AttributeError):
        raise UserError(f"{adapter / _ADAPTER_CONFIG} names no base model: give one with --hf_model_path") from None


def _with_adapter(model: Any, adapter: Path) -> Any:
    require_package("peft", "merging an adapter")
    from peft import PeftModel

    with loading(str(adapter)):
        return PeftModel.from_pretrained(model, adapter).merge_and_unload()
