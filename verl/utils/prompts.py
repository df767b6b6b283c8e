"""Filling a prompt template."""

import re

from verl.config.schema import AgentConfig
from verl.trajectory import Message

_PLACEHOLDER = re.compile(r"\{(question|context|think)\}")


def prompt_messages(config: AgentConfig, template: str, question: str, context: str = "") -> list[Message]:
    values = {"question": question, "context": context, "think": config.reasoning_tag}
    # One pass, so that braces in a question or a passage stay as they are.
    user = {"role": "user", "content": _PLACEHOLDER.sub(lambda match: values[match[1]], template)}
    return [user] if config.system_prompt is None else [{"role": "system", "content": config.system_prompt}, user]
