"""When a turn is over."""

from collections.abc import Sequence

from verl.engine import Finish, Request
from verl.utils.tokenizer import Tokenizer


def finish_reason(sampled: Sequence[int], request: Request, tokenizer: Tokenizer) -> Finish | None:
    """To be asked after every token."""
    if sampled[-1] in tokenizer.end_ids:
        return Finish.END_TOKEN
    if request.stop:
        # A stop string spans no more tokens than it has bytes.
        tail = tokenizer.decode(sampled[-max(len(stop.encode()) for stop in request.stop) :])
        if any(stop in tail for stop in request.stop):
            return Finish.STOP_STRING
    return Finish.LENGTH if len(sampled) >= request.max_tokens else None
