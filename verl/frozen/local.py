"""A frozen model in this process: a causal one, or an encoder-decoder such as T5."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from retrieval.rankers.models import loading, model_identity, without_cudnn_attention
from verl.data.tokenizer import Tokenizer
from verl.errors import UserError
from verl.frozen.model import Result
from verl.hub import locate_model

_BATCH_TOKENS = {"cpu": 8192, "cuda": 32768}


class LocalModel:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self._name = name
        self._device = device
        path = locate_model(name)
        self._tokenizer = Tokenizer.load(path, {"enable_thinking": False})
        with loading(name):
            self._has_encoder: bool = AutoConfig.from_pretrained(path).is_encoder_decoder
            kind = AutoModelForSeq2SeqLM if self._has_encoder else AutoModelForCausalLM
            self._model: Any = kind.from_pretrained(path, dtype=dtype).to(device).eval()
        for module_name, module in self._model.named_modules():
            if module_name.endswith("relative_attention_bias"):
                module.register_forward_hook(_heads_first)
        # The model's own file may ask for sampling, beams or a penalty on repeats.
        self._model.generation_config = GenerationConfig(
            decoder_start_token_id=getattr(self._model.generation_config, "decoder_start_token_id", None),
            eos_token_id=sorted(self._tokenizer.end_ids),
            pad_token_id=self._tokenizer.pad_id,
        )
        self.identity = f"{model_identity(path) or name} in {dtype}"

    def generate(self, prompts: Sequence[str], max_tokens: int) -> list[Result]:
        encoded = [self._encode(prompt, max_tokens) for prompt in prompts]
        kept = sum(len(self._tokenizer.decode(self._tokenizer.without_special(ids)).encode()) for ids in encoded)
        if kept < sum(len(" ".join(prompt.split()).encode(errors="replace")) for prompt in prompts) / 2:
            raise UserError(f"{self._name}'s tokenizer drops most of this text: choose a model for its language")

        def compute(places: list[int]) -> list[Result]:
            inputs = self._prompt_inputs([encoded[at] for at in places])
            output = self._model.generate(**inputs, max_new_tokens=max_tokens)
            written = output[:, 1 if self._has_encoder else inputs["input_ids"].shape[1] :].tolist()
            return [self._reply(ids, len(encoded[at])) for at, ids in zip(places, written, strict=True)]

        return self._in_batches([len(ids) + max_tokens for ids in encoded], compute)

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[Result]:
        replies = [self._tokenizer.encode(reply) for _, reply in pairs]
        prompts = [self._encode(prompt, len(reply)) for (prompt, _), reply in zip(pairs, replies, strict=True)]
        lengths = [len(prompt) + len(reply) for prompt, reply in zip(prompts, replies, strict=True)]

        def compute(places: list[int]) -> list[Result]:
            side = "right" if self._has_encoder else "left"
            targets = self._padded([replies[at] for at in places], side)
            ids, width = targets["input_ids"], targets["input_ids"].shape[1]
            if self._has_encoder:
                logits = self._model(**self._prompt_inputs([prompts[at] for at in places]), labels=ids).logits
            else:
                inputs = self._padded([prompts[at] + replies[at] for at in places])
                positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
                output = self._model(**inputs, position_ids=positions, logits_to_keep=width + 1)
                logits = output.logits[:, -width - 1 : -1]
            log_probs = logits.float().log_softmax(-1).gather(2, ids[..., None])[..., 0]
            sums = log_probs.where(targets["attention_mask"].bool(), 0).sum(1).tolist()
            return [Result(total, lengths[at]) for at, total in zip(places, sums, strict=True)]

        return self._in_batches(lengths, compute)

    def _encode(self, prompt: str, reply_tokens: int) -> list[int]:
        if self._has_encoder:
            ids = self._tokenizer.encode_document(prompt)
        else:
            ids = self._tokenizer.encode_chat([{"role": "user", "content": prompt}])
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if positions and (needed := len(ids) + (0 if self._has_encoder else reply_tokens)) > positions:
            raise UserError(
                f"a prompt needs {needed:,} tokens, and {self._name} has {positions:,} positions: "
                "give it fewer passages, or choose a model with a longer window"
            )
        return ids

    def _reply(self, ids: list[int], prompt_tokens: int) -> Result:
        end = next((at + 1 for at, token in enumerate(ids) if token in self._tokenizer.end_ids), len(ids))
        return Result(self._tokenizer.decode(self._tokenizer.without_special(ids[:end])).strip(), prompt_tokens + end)

    def _prompt_inputs(self, rows: Sequence[list[int]]) -> dict[str, Any]:
        inputs: dict[str, Any] = self._padded(rows)
        if self._has_encoder and self._device.type == "cpu":
            # One prompt fills a CPU, and a batch would build a mask for each row and head in every layer.
            encoder = self._model.get_encoder()
            states = [encoder(input_ids=torch.tensor([row])).last_hidden_state[0] for row in rows]
            inputs["encoder_outputs"] = BaseModelOutput(pad_sequence(states, batch_first=True))
        return inputs

    def _padded(self, rows: Sequence[list[int]], side: str | None = None) -> dict[str, Tensor]:
        side = side or ("right" if self._has_encoder else "left")
        ids = [torch.tensor(row, dtype=torch.long, device=self._device) for row in rows]
        return {
            "input_ids": pad_sequence(ids, True, self._tokenizer.pad_id, side),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0, side),
        }

    def _in_batches(self, lengths: Sequence[int], compute: Callable[[list[int]], list[Result]]) -> list[Result]:
        """Rows of like length share a batch."""
        waiting = sorted(range(len(lengths)), key=lambda at: -lengths[at])
        results: dict[int, Result] = {}
        with torch.inference_mode(), without_cudnn_attention():
            while waiting:
                size = max(1, _BATCH_TOKENS[self._device.type] // lengths[waiting[0]])
                results.update(zip(waiting[:size], compute(waiting[:size]), strict=True))
                waiting = waiting[size:]
        return [results[at] for at in range(len(lengths))]


def _heads_first(_module: object, _inputs: object, bias: Tensor) -> Tensor:
    """The same values of T5's position bias, in the layout that every layer would otherwise copy them into."""
    return bias.movedim(-1, 0).contiguous().movedim(0, -1)
