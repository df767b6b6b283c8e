"""A stand-in for SGLang 1.0.1's HTTP server, written from its source, that runs a plain transformers model.

It has the real one's defaults and refusals for the routes that the client uses. The one liberty is /misbehave, with
which a test asks for a fault.
"""

import argparse
from typing import Any

import torch
import uvicorn
from fastapi import Body, FastAPI
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel, ConfigDict
from transformers import AutoModelForCausalLM, AutoTokenizer


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid")
    max_new_tokens: int = 128
    stop: list[str] | str | None = None
    stop_token_ids: list[int] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    skip_special_tokens: bool = True
    no_stop_trim: bool = False
    sampling_seed: int | None = None


class Generate(BaseModel):
    input_ids: list[int]
    sampling_params: SamplingParams = SamplingParams()
    return_logprob: bool = False


def create_app(model_path):
    app, tokenizer = FastAPI(), AutoTokenizer.from_pretrained(model_path)
    state = app.state
    state.model = AutoModelForCausalLM.from_pretrained(model_path).float()
    state.version, state.released, state.faults, state.prompts = "default", False, {}, []

    def error(message):
        return JSONResponse({"error": {"message": message}}, 400)

    @app.get("/health")
    async def health():
        return PlainTextResponse("")

    @app.post("/misbehave")
    async def misbehave(faults: dict[str, Any] = Body()):  # noqa: B008
        state.faults = faults

    @app.post("/generate")
    async def generate(request: Generate):
        options, ids, entries = request.sampling_params, request.input_ids, []
        if state.released or options.top_k == 0 or not 0 < options.top_p <= 1:
            return error("memory is released, or top_k or top_p is out of range")
        state.prompts.append(list(ids))
        generator = torch.Generator().manual_seed(
            torch.seed() if options.sampling_seed is None else options.sampling_seed
        )
        finish = {"type": "length", "length": options.max_new_tokens}
        for _ in range(options.max_new_tokens):
            if state.faults.get("abort") and entries:
                finish = {"type": "abort", "message": "Aborted"}
                break
            with torch.no_grad():
                logits = state.model(torch.tensor([ids + [entry[1] for entry in entries]])).logits[0, -1]
            log_probs = (logits / (options.temperature or 1)).log_softmax(0)
            probs, order = log_probs.exp().sort(descending=True)
            probs[probs.cumsum(0) - probs > options.top_p] = 0
            probs[1 if not options.temperature else options.top_k if options.top_k > 0 else len(probs) :] = 0
            token = int(order[torch.multinomial(probs, 1, generator=generator)])
            entries.append([float(log_probs[token]), token, None])
            text = tokenizer.decode([entry[1] for entry in entries])
            ends = [tokenizer.eos_token_id, *(options.stop_token_ids or ())]
            if matched := [token] * (token in ends) or [stop for stop in options.stop or () if stop in text]:
                finish = {"type": "stop", "matched": matched[0]}
                break
        details = {"finish_reason": finish, "prompt_tokens": len(ids), "weight_version": state.version}
        if request.return_logprob:
            details["output_token_logprobs"] = entries
        return {"text": text, "output_ids": [entry[1] for entry in entries], "meta_info": details}

    @app.post("/update_weights_from_disk")
    async def update_weights(body: dict[str, Any] = Body()):  # noqa: B008
        if state.released or state.faults.get("refuse_update"):
            return JSONResponse(
                {"success": False, "message": "Failed to update weights", "num_paused_requests": 0}, 400
            )
        if not state.faults.get("keep_weights"):
            state.model = AutoModelForCausalLM.from_pretrained(body["model_path"]).float()
        if not state.faults.get("keep_version"):
            state.version = body.get("weight_version") or state.version
        return {"success": True, "message": "Succeeded to update model weights.", "num_paused_requests": 0}

    @app.get("/model_info")
    async def model_info():
        return {"model_path": str(model_path), "is_generation": True, "weight_version": state.version}

    @app.post("/flush_cache")
    async def flush_cache():
        if state.faults.get("busy_flushes"):
            state.faults["busy_flushes"] -= 1
            return PlainTextResponse("Flush cache failed.\n", 400)
        return PlainTextResponse("Cache flushed.\n")

    @app.post("/release_memory_occupation")
    async def release(body: dict[str, Any] = Body()):  # noqa: B008
        state.released = True

    @app.post("/resume_memory_occupation")
    async def resume(body: dict[str, Any] = Body()):  # noqa: B008
        if not state.released:
            return error("nothing is released")
        state.released = False

    return app


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ["model-path", "host", "dtype", "sampling-defaults", "mem-fraction-static"]:
        parser.add_argument(f"--{flag}")
    for flag in ["port", "tp-size", "max-running-requests", "chunked-prefill-size"]:
        parser.add_argument(f"--{flag}", type=int)
    for flag in [
        "disable-decode-cuda-graph",
        "disable-prefill-cuda-graph",
        "enable-memory-saver",
        "enable-weights-cpu-backup",
    ]:
        parser.add_argument(f"--{flag}", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    uvicorn.run(create_app(arguments.model_path), host=arguments.host, port=arguments.port)
