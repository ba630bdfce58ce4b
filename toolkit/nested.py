"""Values inside a row's objects and lists: paths such as `data.text`, and the text of lists and chat messages."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

NOT_FOUND = object()

_MOST_LEVELS = 12  # of lists and objects around a message's text
# The keys under which a message or one of its parts holds its text. OpenAI, Anthropic and Bedrock write `content` and
# `text`, Gemini `parts`, ShareGPT `value`, and Cohere `message`.
_TEXT_KEYS = ("content", "parts", "text", "value", "message")
_SPEAKER_KEYS = ("role", "from")


def spellings(row: Mapping[Any, Any], name: str) -> list[Any]:
    """Return the key of that name, or else the keys that differ from it only in letter case and outer spaces."""
    if name in row:
        return [name]
    folded = name.casefold()
    return [key for key in row if str(key).strip().casefold() == folded]


def _as_builtin(value: Any) -> Any:
    """pandas gives a column of lists as numpy arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


@lru_cache(maxsize=256)
def path_steps(path: str) -> tuple[str, ...]:
    """Split a path at its dots. `messages[0].content` is another way to write `messages.0.content`."""
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", path).split("."))


def follow_path(value: Any, steps: tuple[str, ...]) -> Any:
    """Follow a path into objects and lists.

    Args:
        value: A row, or a value within one.
        steps: What `path_steps` gives. In an object, a step is a key; several steps may also be one key with dots. In a
            list, a number is an index, which counts from the end if it is negative, and any other step is taken in
            every item.

    Returns:
        The value at the end of the path, None if there is a null on the way, or else `NOT_FOUND`.
    """
    if not steps or value is None:
        return value
    if type(value) is dict or isinstance(value, Mapping):
        return _follow_keys(value, steps)
    items = _as_builtin(value)
    if not isinstance(items, list | tuple):
        return NOT_FOUND
    if re.fullmatch(r"-?\d{1,9}", steps[0]):
        index = int(steps[0])
        return follow_path(items[index], steps[1:]) if -len(items) <= index < len(items) else NOT_FOUND
    found = [inner for item in items if (inner := follow_path(item, steps)) is not NOT_FOUND]
    return NOT_FOUND if items and not found else found


def _follow_keys(fields: Mapping[Any, Any], steps: tuple[str, ...]) -> Any:
    """Try the longest key first, and other spellings only when no exact key leads anywhere."""
    for exact in (True, False):
        for length in range(len(steps), 0, -1):
            name = ".".join(steps[:length])
            keys = [name] if exact else spellings(fields, name)
            if len(keys) == 1 and keys[0] in fields and (exact or keys[0] != name):
                found = follow_path(fields[keys[0]], steps[length:])
                if found is not NOT_FOUND:
                    return found
    return NOT_FOUND


def joined_text(value: Any) -> str | None:
    """Join a list of texts or of chat messages, with a line break between them.

    Roles are left out, and so are the parts of a message that hold no text, such as images and tool calls.

    Args:
        value: A list, or a single message.

    Returns:
        The text, which is empty for an empty list. None if the value is neither texts nor messages.
    """
    value = _as_builtin(value)
    if isinstance(value, Mapping) and any(key in value for key in _SPEAKER_KEYS):
        value = [value]
    if not isinstance(value, list | tuple):
        return None
    texts = list(_texts_within(value, _MOST_LEVELS))
    return "\n".join(filter(None, texts)) if texts or not value else None


def _texts_within(value: Any, levels_left: int) -> Iterator[str]:
    value = _as_builtin(value)
    if isinstance(value, str):
        yield value
    elif levels_left and isinstance(value, list | tuple):
        for item in value:
            yield from _texts_within(item, levels_left - 1)
    elif levels_left and isinstance(value, Mapping):
        # Parquet gives every message the keys of all the others, with nulls.
        content = next((value[key] for key in _TEXT_KEYS if value.get(key) is not None), None)
        if content is None and isinstance(value.get("data"), Mapping):  # LangChain wraps each message so.
            content = value["data"]
        yield from _texts_within(content, levels_left - 1)


def text_paths(fields: Mapping[Any, Any], levels: int = 4) -> Iterator[str]:
    """Yield the path of each text in an object, and of each list that can be joined, so many levels deep."""
    for key, value in fields.items():
        if isinstance(value, str) or joined_text(value):
            yield str(key)
        elif levels > 1 and isinstance(value, Mapping):
            yield from (f"{key}.{path}" for path in text_paths(value, levels - 1))
        elif levels > 1 and isinstance(value, list) and value and isinstance(value[0], Mapping):
            yield from (f"{key}.{path}" for path in text_paths(value[0], levels - 1))
