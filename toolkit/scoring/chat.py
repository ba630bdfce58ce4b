"""Prompts in an instruction-tuned model's chat format.

The first message begins with the instruction and the list of labels. Each demonstration is an earlier turn, the row is
the last message, and the label is the answer to it.

    user:       Classify the text into one of these categories.
                - sports
                - business: companies, jobs or money

                Text: {text}
    assistant:  Category: {label}

A label's words are its description, and only its name is scored. `instruction` replaces the first line. The opening is
computed once and never cut, so it must fit `max_tokens`. Qwen's base models need `chat = true`.

With `chat = true` and a `template`, no list is added and the labels' words are scored. The template is the user's
message, except that the line with `{label}` begins the answer if it reads no field.

The chat template runs once, at export, in Jinja's sandbox: for at most 2 seconds, 20,000 characters and, on Linux, 512
MB. It is told a fixed date, and not to reason aloud. No row can spell its control tokens. A marker that the
tokenizer has no token for, such as Llama 2's `[INST]`, is ordinary text.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import structs
from tokenizers import Tokenizer

from toolkit.backends.export import ChatFormat, ModelConfig, ModelDescription
from toolkit.errors import ToolkitError
from toolkit.scoring.pool import ExamplePool
from toolkit.scoring.scorer import Prompts, token_limit, up_to_label
from toolkit.task.spec import Pattern, Task, name_as_text
from toolkit.task.template import Part, Slot, TokenIds, merge_text
from toolkit.tokens import plain_tokenizer

DEFAULT_INSTRUCTION = "Classify the text into one of these categories."
DEFAULT_TEMPLATE = "Text: {text|strip}\nCategory: {label}"

_BLANK_LINE = "\n\n"
_LEAST_TEXT_TOKENS = 32  # that the first message's opening must leave for a row and its template
_TURN_OFF = "for a plain prompt set `chat = false` (--no-chat)"


class _ChatModel(NamedTuple):
    """A `ModelDescription` whose prompts open a conversation."""

    manifest: ModelConfig
    tokenizer: Tokenizer


def _without_leading_space(step: dict[str, Any]) -> dict[str, Any]:
    """Stop one step of a tokenizer from putting a space before a text."""
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if step.get("type") == "Metaspace":
        return step | {"prepend_scheme": "never"}
    if step.get("type") == "ByteLevel":
        return step | {"add_prefix_space": False}
    return step


class _ChatTokenizer:
    """Tokenises the pieces of a conversation as they would be tokenised in one string.

    Args:
        tokenizer: The model's tokenizer.
        control_tokens: The added tokens that its chat template can write.

    Attributes:
        for_messages: The tokenizer for text within a message, which cannot spell a control token.
    """

    def __init__(self, tokenizer: Tokenizer, control_tokens: Sequence[str]) -> None:
        definition = json.loads(tokenizer.to_str())
        for token in definition["added_tokens"]:
            token["special"] |= token["content"] in control_tokens
        self._control_ids = {token["id"] for token in definition["added_tokens"] if token["special"]}
        self._for_format = plain_tokenizer(json.dumps(definition))
        self._for_format.encode_special_tokens = False
        for key in ("normalizer", "pre_tokenizer"):
            definition[key] = json.loads(json.dumps(definition[key]), object_hook=_without_leading_space)
        self.for_messages = plain_tokenizer(json.dumps(definition))

    @staticmethod
    def _ids_before_word(tokenizer: Tokenizer, text: str, space: str = "") -> list[int]:
        """Return a text's ids where `space` and a word follow it. That decides how its final blanks are split."""
        alone = tokenizer.encode(text, add_special_tokens=False).ids
        followed = tokenizer.encode(f"{text}{space}a", add_special_tokens=False)
        return followed.ids[:-1] if followed.offsets[-1][0] == len(text) else alone

    def opening_ids(self, opening: str, header: str, next_space: str) -> list[int]:
        """Return the ids of the format's opening and the first message's header, before `next_space` and a word."""
        opening, space = _split_final_space(opening)
        ids = self._ids_before_word(self._for_format, opening, space)
        if header:
            ids += self._ids_before_word(self.for_messages, space + header + _BLANK_LINE, next_space)
        return ids

    def parts(self, text: str) -> list[Part]:
        """Turn the format's text between two messages into parts. Its ends stay text, which may join a message's."""
        body, space = _split_final_space(text)
        encoding = self._for_format.encode(body, add_special_tokens=False)
        first = next((at for at, token_id in enumerate(encoding.ids) if token_id in self._control_ids), None)
        if first is None:
            return [text]
        ids = self._ids_before_word(self._for_format, body, space)
        return [body[: encoding.offsets[first][0]], TokenIds(tuple(ids[first:])), space]


def _split_final_space(text: str) -> tuple[str, str]:
    body = text.rstrip(" ")
    return body, text[len(body) :]


def _split_at_answer(parts: Sequence[Part]) -> tuple[list[Part], list[Part]]:
    """Split a template into the user's message and the answer, which is the label's line if that reads no field."""
    parts = merge_text(_BLANK_LINE if part is Slot.SEP else part for part in parts)
    slot = parts.index(Slot.LABEL)
    *message, last = parts[:slot] or [""]
    if not isinstance(last, str):
        return [*message, last], [*parts[slot:]]
    before, line_break, answer_start = last.rpartition("\n")
    if not line_break:
        return [*message, last.rstrip()], [*parts[slot:]]
    return [*message, before.rstrip()], [answer_start, *parts[slot:]]


def _label_list(task: Task) -> str:
    """Return a line for each label, with its words as its description where they say more than its name."""
    lines = []
    for name, words in task.all_patterns()[0].words.items():
        shown = name_as_text(name)
        descriptions = [text for word in words if (text := str(word[0]).strip()) != shown]
        lines.append(f"- {shown}: {', '.join(descriptions)}" if descriptions else f"- {shown}")
    return "\n".join(lines)


def _header(task: Task) -> str:
    """Return the text that begins the first message."""
    instruction = (task.instruction or "").strip()
    return f"{instruction or DEFAULT_INSTRUCTION}\n{_label_list(task)}" if task.lists_labels else instruction


def _checked_format(task: Task, model_config: ModelConfig) -> ChatFormat:
    chat = model_config.chat
    if chat is None:
        raise ToolkitError(f"{task.model} has no chat template. Remove `chat`, or use an instruction-tuned model.")
    if chat.fault:
        raise ToolkitError(
            f"The chat template of {task.model} cannot be used: {chat.fault}. Correct the template, or {_TURN_OFF}."
        )
    if task.demonstrations and chat.earlier_turn is None:
        raise ToolkitError(
            f"The chat template of {task.model} takes no earlier turns. Remove [demonstrations], or {_TURN_OFF}."
        )
    return chat


def chat_prompts(task: Task, export: ModelDescription, pool: ExamplePool | None) -> Prompts:
    """Build a task's prompts in a causal model's chat format.

    Args:
        task: The task. With `lists_labels`, the prompt lists the labels and their names are scored. Otherwise the
            task's template and words are only set into the conversation.
        export: The model.
        pool: The examples, if the task has demonstrations.

    Returns:
        The prompts, whose fixed opening the engine computes once.

    Raises:
        ToolkitError: If the model has no usable chat template, or the labels leave no room for a row.
    """
    chat = _checked_format(task, export.manifest)
    tokenizer = _ChatTokenizer(export.tokenizer, chat.control_tokens)
    header = _header(task)
    # Where a row's prompt can begin a message, a space that the format puts before a message joins its first word.
    space = _split_final_space(chat.opening)[1] if pool or not header else ""
    opening_ids = tokenizer.opening_ids(chat.opening, header, space)
    limit = token_limit(task, export.manifest.max_tokens)
    if len(opening_ids) + _LEAST_TEXT_TOKENS > limit:
        raise ToolkitError(
            f"The chat prompt's opening, with any instruction and list of labels, takes {len(opening_ids):,} of its "
            f"{limit:,} tokens. Shorten those, raise `max_tokens` if the model allows, or {_TURN_OFF}."
        )
    # The format's own tokens end each demonstration, so no separator is added.
    special_tokens = structs.replace(export.manifest.special_tokens, opening=opening_ids, separator=[])
    model = _ChatModel(structs.replace(export.manifest, special_tokens=special_tokens), tokenizer.for_messages)

    def as_turn(pattern: Pattern, before_answer: str, after_answer: str = "") -> Pattern:
        message, answer = _split_at_answer(pattern.parts)
        ending = tokenizer.parts(after_answer.removesuffix(space))
        parts = [space, *message, *tokenizer.parts(before_answer), *answer, *ending]
        return Pattern(pattern.source, merge_text(parts), pattern.words)

    scored = structs.replace(task, labels=list(task.labels)) if task.lists_labels else task
    groups = scored.patterns(DEFAULT_TEMPLATE)
    queries = [[as_turn(pattern, chat.before_answer) for pattern in group] for group in groups]
    examples = [as_turn(pattern, *chat.earlier_turn) for pattern in groups[0]] if chat.earlier_turn else None
    return Prompts(structs.replace(task, instruction=None), model, queries, up_to_label(model), pool, examples)
