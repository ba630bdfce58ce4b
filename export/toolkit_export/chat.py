"""Work out a causal model's chat format, by running its chat template once on placeholder messages.

An export holds the resulting texts and not the template. So labelling runs no template, and gives the same prompts on
any day.
"""

import json
import re
import subprocess
import sys
from itertools import cycle
from typing import Any

from toolkit.backends.export import ChatFormat
from toolkit_export import chat_sandbox

_MESSAGES = ("First-Question-7f3a", "First-Answer-7f3a", "Second-Question-7f3a")
_TIMEOUT_SECONDS = 10 if sys.platform == "win32" else 120  # Elsewhere the child's limit on CPU time comes first.
_REASONING_TAG = "<think>"


class _TemplateFault(Exception):
    """Why a chat template cannot be used."""


def read_chat_format(tokenizer: Any, model_type: str) -> ChatFormat | None:
    """Return how a model's conversations are written.

    Args:
        tokenizer: The model's transformers tokenizer.
        model_type: The `model_type` of its config.json.

    Returns:
        The format, or None if the model has no chat template. A template that is broken or breaks a limit gives a
        format that holds only its `fault`, since the model still serves plain prompts.
    """
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    if not template:
        return None
    # Qwen's base models come with the tuned ones' template, but end a text with another token.
    is_tuned = not (model_type.startswith("qwen") and tokenizer.eos_token == "<|endoftext|>")
    try:
        one_turn, two_turns = _render(template, tokenizer.special_tokens_map)
        opening, before_answer = _around_messages(one_turn, 1)
    except _TemplateFault as fault:
        return ChatFormat(is_tuned=is_tuned, fault=str(fault))
    try:
        _, before_earlier_answer, after_earlier_answer, _ = _around_messages(two_turns, 3)
        earlier_turn = before_earlier_answer, after_earlier_answer
    except _TemplateFault:
        earlier_turn = None
    # An earlier turn shows what stands right before an answer, where a new turn lacks a space or opens some reasoning.
    if earlier_turn and (earlier_turn[0] == f"{before_answer} " or before_answer.rstrip().endswith(_REASONING_TAG)):
        before_answer = earlier_turn[0]
    written = "".join([template, opening, before_answer, *(earlier_turn or ())])
    added_tokens = (token.content for token in tokenizer.added_tokens_decoder.values())
    control_tokens = [token for token in added_tokens if token.strip() and token in written]
    return ChatFormat(opening, before_answer, earlier_turn, control_tokens, is_tuned)


def _render(template: object, special_tokens: dict[str, Any]) -> list[dict[str, str]]:
    """Return the sandbox's replies for a conversation of one message, and for one of three."""
    roles = cycle(("user", "assistant"))
    messages = [{"role": role, "content": content} for content, role in zip(_MESSAGES, roles, strict=False)]
    options = {"add_generation_prompt": True, "enable_thinking": False, "tools": None, "documents": None}
    request = {"template": template, "variables": special_tokens | options, "conversations": [messages[:1], messages]}
    try:
        replies = subprocess.check_output(
            [sys.executable, "-P", chat_sandbox.__file__],
            input=json.dumps(request).encode(),
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.SubprocessError:
        raise _TemplateFault(f"it does not finish within {chat_sandbox.CPU_SECONDS} seconds of computing") from None
    return json.loads(replies)


def _around_messages(reply: dict[str, str], count: int) -> list[str]:
    """Return the texts before, between and after the first `count` placeholder messages of a rendered conversation."""
    if "fault" in reply:
        raise _TemplateFault(reply["fault"])
    pieces = re.split(f"({'|'.join(_MESSAGES)})", reply["text"])
    if tuple(pieces[1::2]) != _MESSAGES[:count]:
        raise _TemplateFault("it does not write each message once and unchanged")
    return pieces[::2]
