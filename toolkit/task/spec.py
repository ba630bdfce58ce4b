"""A task: its keys, their checks, and its file."""

import logging
import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from toolkit.errors import ToolkitError, suggest
from toolkit.storage import digest, local_path
from toolkit.task.entities import EntityReader, around_entities
from toolkit.task.template import Field, FieldReader, Part, Slot, Soft, escape, field_names, merge_text, parse

log = logging.getLogger(__name__)

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
_RELATION_TEMPLATE = "{text}{sep}{head} {label} {tail}."
_MOST_LABELS = 10_000
_LONGEST_TEMPLATE = 100_000

Words = dict[str, str | list[str]]
Calibration = Literal["content-free", "batch", "none"]
Decoding = Literal["max-first", "left-to-right", "one-pass"]
# These keys of a task are also plausible names for a label.
_ALSO_WORDS = ("range", "prior", "entailment", "contradiction", "instruction", "chat", "labels", "demonstrations")
_CHOICES = {
    "calibration": "content-free, batch, none",
    "decoding": "max-first, left-to-right, one-pass",
    "long_text": "windows, truncate",
    "masks": "own, longest",
    "select": "sample, nearest, random, fixed",
}
_BACKSLASH = "In double quotes a backslash is an escape: write paths with / or in single quotes."
# A pattern for a faulty line of TOML followed by the parser's message, and the remedy for it.
_HINTS = [
    ("[“”‘’]\\s*\n", "Replace the curly quotes with straight ones."),  # noqa: RUF001
    ("[\xa0\u200b]", "Replace the line's no-break or invisible spaces with plain ones."),
    ("^```", "Remove the ``` lines."),
    (r"\\", _BACKSLASH),
    (r"=\s*(True|False|TRUE|FALSE)", "Write true or false in small letters."),
    ("Cannot overwrite|Cannot declare", "Give each key once."),
    (
        r"^[^\"'=\n]*[^\w\"'=\s-][^=\n]*=|^\w+ +\w[^=\n]*=|^[^=\n]*[^\0-\x7f][^=\n]*=",
        "Put the name before = in quotes.",
    ),
]


class OwnWords(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A template that replaces some labels' words."""

    text: str
    labels: Words = {}


class Demonstrations(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Labelled examples to show the model beside each row.

    These are the keys of a task file's `[demonstrations]` table. Each example is the template with its label's first
    word filled in. Examples follow the row for a masked LM, and precede it for a causal one. They do not always help a
    model that was not tuned with them.

    A row never gets an example with its own text, and the draws are seeded by the row's content. An example is cut to
    an even share of `max_tokens`, but not below 64 tokens. Where room is short, each label's later picks are dropped
    first, and fixed examples are dropped from the end that is away from the row.

    Attributes:
        examples: A file of rows with the template's fields and a gold label. Every label needs an example.
        select: "sample", the default, draws at random from each label's nearer half by cosine, as in LM-BFF. "nearest"
            takes each label's nearest, and "random" takes any, with no encoder. "fixed" shows all of up to 500 examples
            in the file's order, which must fit; for a causal model they cost almost nothing a row.
        per_class: The examples of each label in a prompt, by default 1. A label with fewer gives what it has.
        sets: The prompts for each row, each of which costs a pass. Their logits are averaged. By default there are 16
            for "sample", and otherwise 1.
        candidates: The most examples of a label that a draw is made from, by default 64. For LM-BFF's exact rule on a
            large pool, raise it to half the label's examples.
        encoder: The sentence encoder that finds the nearest examples, by default all-MiniLM-L6-v2. It reads a text's
            first 256 tokens, always in fp32. A label with 10,000 examples gets an HNSW index if `hnsw` is installed.
        gold: The field with the examples' labels, by default `label`.
        class_names: The labels of the gold values 0, 1 and so on.
    """

    examples: str
    select: Literal["sample", "nearest", "random", "fixed"] = "sample"
    per_class: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    sets: Annotated[int, msgspec.Meta(ge=1, le=64)] | None = None
    candidates: Annotated[int, msgspec.Meta(ge=1)] = 64
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    gold: str = "label"
    class_names: list[str] | None = None  # of the gold class numbers 0, 1, 2 and so on

    def __post_init__(self) -> None:
        if self.select in ("nearest", "fixed") and (self.sets or 1) > 1:
            raise ToolkitError(f'With select = "{self.select}", every set would be the same. Remove `sets`.')
        if self.select == "fixed" and self.per_class > 1:
            raise ToolkitError('With select = "fixed", every example in the file is shown. Remove `per_class`.')

    @property
    def retrieves(self) -> bool:
        return self.select in ("sample", "nearest")

    @property
    def set_count(self) -> int:
        return self.sets or (16 if self.select == "sample" else 1)


@dataclass(frozen=True)
class Pattern:
    """A parsed template, with each label's parsed words."""

    source: str
    parts: tuple[Part, ...]
    words: dict[str, list[tuple[Part, ...]]]

    @property
    def candidates(self) -> list[tuple[Part, ...]]:
        return [word for words in self.words.values() for word in words]

    def filled(self, word: tuple[Part, ...]) -> tuple[Part, ...]:
        """The template with a word in the label's slot."""
        spaced = isinstance(word[0], str) and word[0].startswith(" ")
        pieces: list[Part] = []
        for part in self.parts:
            if part is Slot.LABEL and spaced and pieces and isinstance(pieces[-1], str):
                pieces[-1] = pieces[-1].removesuffix(" ")
            pieces += word if part is Slot.LABEL else (part,)
        return merge_text(pieces)


class Task(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, dict=True):
    """The keys of a task file, which is TOML. In Python they are keyword arguments.

    Paths in a file are relative to it. A key that the model cannot follow is refused, and one that merely has no effect
    gets a warning. A task may have 10,000 labels, and a template 100,000 characters.

    A template is text with these parts. A row's text is inserted once and stays text, so braces, `[MASK]` or `</s>` in
    it are ordinary characters.

        {label}               The answer's slot.
        {name}                The row's field of that name. If there is none, letter case is ignored.
        {data.text}           A path into the row's objects and lists. See `Source`.
        {name|filter|filter}  The field after `trim_end` (which removes final punctuation), `lower_first`,
                              `upper_first`, `lower` or `strip`.
        {sep}                 A segment boundary. For a causal model it is a blank line.
        {{ and }}             Literal braces.
        {soft}                A learned vector that starts at random. A task with vectors must be trained.
        {soft:It was}         A learned vector for each token of those words. As a label's word it is one vector that
                              starts from their mean, which makes a long name one token.

    A label with no words is its own word, with underscores read as spaces. Words are tokenised as they stand in the
    prompt, so in `It was {label}.` the word has a leading space. A word that is typed with a leading space always keeps
    it. Words may name fields, such as "{choice1|lower_first}", which gives each row its own candidates. A word that the
    tokenizer cannot read is refused, and so are two labels with the same tokens in every template.

    Attributes:
        model: A Hugging Face name, `name@revision`, or a folder. Its kind decides the method and the default template.
            Without a model, the adaptive method is used where it suits the task, and otherwise entailment.
        encoder: The adaptive method's sentence encoder, beside an NLI `model`. If a template is given too, the NLI
            model reads the template and the encoder reads its fields, so it should say that the text is about the
            label.
        labels: A list of names, or a table from each name to one or more words. An NLI model takes the best of a
            label's words, and other models their mean. A tuned classifier has its own labels.
        template: A template, or a list of templates whose logits are averaged. An entry of the list may have its own
            words, as in `{ text = "A {label} film: {text}", labels = { negative = "bad" } }`.
        template_by: A field whose value picks the row's template from a `[template]` table. A row needs only the fields
            of its own template, and a value with no template makes an error row.
        multi_label: Whether to give a list of every label that scores above 0.5, or above the minimum score if there is
            one. It needs an NLI model, a classifier with one output, or a masked LM that was trained for it.
        none_label: The name to give where no label applies. It needs the same kinds of model.
        range: `[low, high]` asks for a number, which is `low + (high - low) * p(second label)` for two labels.
        calibration: The bias that is subtracted from each label's logit, once for each template. "content-free" takes
            the labels' probabilities for `N/A` and the empty text, and for a causal model `[MASK]` too. It is the
            default for an untrained language model with fixed words, and "none" is the default otherwise. "batch" takes
            the mean log-probability over at least 32 rows of the corpus, which assumes even classes and harms a skewed
            corpus.
        prior: Each label's expected share, whose logarithm is added to its logit. In the adaptive method it takes the
            place of the shares that would be learned, so even shares favour no label. Labels that are judged on their
            own (`multi_label`, `none_label`) take neither a prior nor calibration.
        max_tokens: The longest prompt. By default it is the model's limit up to 2,048, because attention's memory can
            grow with the square of the length. A causal model takes at most 8,192.
        long_text: What happens to a row that does not fit. "windows", the default, splits its longest field into even
            windows and averages their logits by tokens; a label that is judged on its own takes its best window.
            "truncate" drops the end of that field, as filling does, and a pair whose other text is long too. The
            template and the label words are never cut, and such a row gets no demonstrations.
        entailment: An NLI model's column for entailment, by name or number. By default it is found by its name.
        contradiction: Its column for contradiction. By default that is `contradiction` or `not_entailment`.
        decoding: The order in which a masked LM fills a word of several tokens. "max-first", the default, fills the
            mask whose token is likeliest, and "left-to-right" the first open one. "one-pass" fills all at once, which
            is much cheaper with many labels.
        masks: "own", the default, gives each word as many masks as it has tokens. "longest" gives every word the
            longest one's number, and leaves the extra masks unfilled.
        instruction: Text that opens a causal model's prompt.
        chat: Whether a causal model uses its chat template. By default it does, unless there is a `template`.
        demonstrations: Examples to show beside each row. See `Demonstrations`.
        spans: Two fields that each hold `[start, end]`, the character offsets of an entity with the end excluded.
            `{head}` and `{tail}` are then the entities, and `{text}` reads `The @ storm @ caused a # flood #.` The
            default template is `{text}{sep}{head} {label} {tail}.` A long text loses what is furthest from them.
    """

    model: str = ""  # If it is empty, loading the task fills it in, and `encoder` too where that suits.
    encoder: str | None = None
    template: str | list[str | OwnWords] | dict[str, str] | None = None
    template_by: str | None = None
    instruction: str | None = None
    chat: bool | None = None  # Loading the task sets it for an instruction-tuned model, unless there is a template.
    labels: list[str] | Words = []
    calibration: Calibration | None = None
    max_tokens: int | None = None
    multi_label: bool = False
    none_label: str | None = None
    range: tuple[float, float] | None = None
    prior: dict[str, float] | None = None
    entailment: str | int | None = None
    contradiction: str | int | None = None
    decoding: Decoding = "max-first"
    masks: Literal["own", "longest"] = "own"
    demonstrations: Demonstrations | None = None
    spans: tuple[str, str] | None = None
    long_text: Literal["truncate", "windows"] | None = None

    def __post_init__(self) -> None:
        names = list(self.labels)
        if len(names) > _MOST_LABELS:
            raise ToolkitError(f"There are {len(names):,} labels, and the limit is {_MOST_LABELS:,}. Merge some.")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ToolkitError(f"The label {repeated[0]!r} is given twice. Give each label once.")
        if not all(name.strip() for name in [*names, "x" if self.none_label is None else self.none_label]):
            raise ToolkitError("A label's name is empty. Name it, or remove it.")
        if self.none_label in names:
            raise ToolkitError(f"{self.none_label!r} is both a label and `none_label`. Remove it from the labels.")
        if self.encoder == "":
            raise ToolkitError("`encoder` is empty. Name a sentence encoder, or leave it out.")
        if self.template is not None and not self.template:
            raise ToolkitError("`template` is empty. Give at least one, or leave the key out.")
        if bool(self.template_by) != isinstance(self.template, dict):
            raise ToolkitError(
                "`template_by` names a field, and [template] has one for each of its values. Give both or neither."
            )
        if self.demonstrations and (self.template_by or not names):
            raise ToolkitError("[demonstrations] needs `labels`, and cannot be combined with `template_by`.")
        if self.spans and self.template_by:
            raise ToolkitError("`spans` cannot be combined with `template_by`. Remove one of them.")
        if self.spans and self.long_text == "windows":
            raise ToolkitError("With `spans`, a long text is cut around its entities. Remove `long_text`.")
        if self.range and not -math.inf < self.range[0] < self.range[1] < math.inf:
            raise ToolkitError(f"`range` is {list(self.range)}. Give the lowest value, then the highest.")
        if self.range and (self.multi_label or self.none_label):
            raise ToolkitError(
                "`range` asks for a number, so `multi_label` and `none_label` do not apply. Remove them."
            )
        if self.prior and not all(0 < share < math.inf for share in self.prior.values()):
            raise ToolkitError("Every share in `prior` must be above zero.")
        if self.template_by in self.fields[:-1]:
            raise ToolkitError(
                f"{self.template_by!r} picks the template, so write its value in place of {{{self.template_by}}}."
            )

    @property
    def given(self) -> list[str]:
        """The keys that differ from their defaults."""
        return [key.name for key in msgspec.structs.fields(self) if getattr(self, key.name) not in (key.default, [])]

    @property
    def models(self) -> tuple[str, ...]:
        """The names of the model, and of the encoder if there is one."""
        return (self.model, self.encoder) if self.encoder else (self.model,)

    @property
    def suits_chat(self) -> bool:
        """Whether the task leaves its prompt to the model, and has fixed labels that a chat prompt can list."""
        if self.template or not self.labels:
            return False
        return all(len(word) == 1 and isinstance(word[0], str) for word in self.all_patterns()[0].candidates)

    @property
    def lists_labels(self) -> bool:
        """Whether the prompt lists the labels with their words as descriptions, and their names are scored."""
        return bool(self.chat) and self.suits_chat

    def released_digests(self) -> list[str]:
        """Return the digests by which an unfinished run may know the task. Release 0.3 left out the default model."""
        unnamed = [msgspec.structs.replace(self, model="")] if self.model == DEFAULT_MODEL else []
        return [digest(task) for task in (self, *unnamed)]

    def with_default_model(self) -> "Task":
        """Return the task with the default NLI model, if it names none."""
        return self if self.model else msgspec.structs.replace(self, model=DEFAULT_MODEL)

    def with_labels(self, names: list[str]) -> "Task":
        """Return the task with these labels after its own. Each has its name as its word."""
        if isinstance(self.labels, dict):
            return msgspec.structs.replace(self, labels=self.labels | {name: as_word(name) for name in names})
        return msgspec.structs.replace(self, labels=[*self.labels, *names])

    @property
    def choices(self) -> list[str]:
        return list(self.template) if isinstance(self.template, dict) else []

    @cached_property
    def label_words(self) -> Words:
        """Each label's words, which in a plain list of labels are their names."""
        return self.labels if isinstance(self.labels, dict) else {name: as_word(name) for name in self.labels}

    @cached_property
    def _groups(self) -> list[list[Pattern]]:
        return self._parsed("{text} {label}")

    def all_patterns(self) -> list[Pattern]:
        return [pattern for group in self._groups for pattern in group]

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """What is read from each row. The field that picks the template comes last."""
        return fields_of(self.all_patterns()) + ((self.template_by,) if self.template_by else ())

    @cached_property
    def has_row_words(self) -> bool:
        return any(field_names(pattern.candidates) for pattern in self.all_patterns())

    def reader(self, text_field: str | None = None) -> FieldReader:
        if self.spans:
            return EntityReader(self.fields, text_field, self.spans)
        needs = zip(self.choices, map(fields_of, self._groups), strict=False)
        return FieldReader(self.fields, text_field, dict(needs))

    def patterns(self, default_template: str) -> list[list[Pattern]]:
        """For each value of `template_by`, or else just once: the templates whose logits are averaged."""
        return self._groups if self.template else self._parsed(default_template)

    def _parsed(self, default_template: str) -> list[list[Pattern]]:
        if isinstance(self.template, dict):
            return [[self._pattern(at, OwnWords(text))] for at, text in enumerate(self.template.values())]
        return [[self._pattern(at, template) for at, template in enumerate(self.templates(default_template))]]

    def templates(self, default: str) -> list[OwnWords]:
        """Those of a task that has no `template_by`."""
        if isinstance(self.template, list):
            return [OwnWords(item) if isinstance(item, str) else item for item in self.template]
        return [OwnWords(str(self.template or (_RELATION_TEMPLATE if self.spans and self.labels else default)))]

    def _pattern(self, number: int, template: OwnWords) -> Pattern:
        if len(template.text) > _LONGEST_TEMPLATE:
            raise ToolkitError(
                f"A template has {len(template.text):,} characters, and the limit is {_LONGEST_TEMPLATE:,}. Shorten it."
            )
        parts = _placed(parse(template.text), str(number))
        if self.labels and Slot.LABEL not in parts:
            raise ToolkitError(f"The template {template.text!r} has no {{label}}. Put it where the answer belongs.")
        if not any(isinstance(part, Field) for part in parts):
            raise ToolkitError(
                f"The template {template.text!r} reads nothing from the row. Add a field, such as {{text}}."
            )
        for name in template.labels:
            if name not in self.labels:
                raise ToolkitError(
                    f"A template gives words to {name!r}, which is no label. {suggest(name, self.labels)}"
                )
        given = enumerate((self.label_words | template.labels).items())
        words = {name: _parse_words(name, own, f"label{at}") for at, (name, own) in given}
        return Pattern(template.text, tuple(around_entities(parts)) if self.spans else parts, words)


def _placed(parts: tuple[Part, ...], place: str) -> tuple[Part, ...]:
    return tuple(replace(p, place=f"{place}.{at}") if isinstance(p, Soft) else p for at, p in enumerate(parts))


def fields_of(patterns: list[Pattern]) -> tuple[str, ...]:
    return field_names(parts for pattern in patterns for parts in (pattern.parts, *pattern.candidates))


def name_as_text(name: str) -> str:
    """Return a label's name as it reads in a prompt."""
    return name.replace("_", " ").strip()


def as_word(name: str) -> str:
    """Return the label word that renders to a label's name."""
    return escape(name_as_text(name))


def _parse_words(label: str, given: str | list[str], place: str) -> list[tuple[Part, ...]]:
    words = [given] if isinstance(given, str) else given
    if not words or not all(word.strip() for word in words):
        raise ToolkitError(f"The label {label!r} has an empty word. Give it at least one word, and no blank ones.")
    parsed = [_placed(parse(word), f"{place}.{at}") for at, word in enumerate(dict.fromkeys(words))]
    if any(isinstance(part, Slot) or (isinstance(part, Soft) and len(word) > 1) for word in parsed for part in word):
        raise ToolkitError(
            f"A word of the label {label!r} holds {{label}}, {{sep}}, or {{soft}} beside something else. "
            "Use text and fields, or {soft} alone."
        )
    return [
        tuple(replace(part, shrinks=False) if isinstance(part, Field) else part for part in word) for word in parsed
    ]


_KEYS = Task.__struct_fields__


def read_text(path: Path) -> str:
    """Read a UTF-8 file that the user wrote, or raise a `ToolkitError` that says why it cannot be read."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ToolkitError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise ToolkitError(f"{path} is a folder. Name a file, or give a bundle with --bundle.") from None
    except UnicodeDecodeError:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def task_from(settings: Mapping[str, Any]) -> Task:
    """Build a task from the keys of a task file.

    Args:
        settings: The keys with their values, as TOML or JSON gives them.

    Returns:
        The task.

    Raises:
        ToolkitError: If a key is unknown or a value is wrong.
    """
    for key in settings:
        if key not in _KEYS:
            raise ToolkitError(f"Unknown key {key!r}. {suggest(key.lower(), _KEYS)}")
    if settings.get("model") == "":
        raise ToolkitError("`model` is empty. Name a model or a folder, or leave it out.")
    table = settings.get("demonstrations")
    for key in table if isinstance(table, dict) else ():
        if key not in (known := Demonstrations.__struct_fields__):
            remedy = "Move it above the first table." if key in _KEYS else suggest(key, known)
            raise ToolkitError(f"Unknown key {key!r} in [demonstrations]. {remedy}")
    try:
        return msgspec.convert(settings, Task)
    except msgspec.ValidationError as error:
        cause = str(error).replace("$.", "").replace(" | null", "").replace("object", "table")
        if "Expected `str`" in cause:
            cause += ". Put names and words in quotes"
        choices = [f" Choose from: {values}." for key, values in _CHOICES.items() if f"{key}`" in cause]
        raise ToolkitError(f"{cause}.{''.join(choices)}") from None


def _is_setting(key: str, value: object) -> bool:
    """Whether an entry of [labels] or [template] was meant as a key of the task. Some keys are fair names too."""
    if "_" in (folded := key.lower().replace("-", "_")):
        return folded in _KEYS
    words = value if isinstance(value, list) else [value]
    are_words = all(isinstance(word, str) and not word.startswith("LABEL_") for word in words)
    return key in _KEYS and not (key in _ALSO_WORDS and are_words)


def _check_placement(settings: Mapping[str, Any]) -> None:
    """In TOML, a setting written below [labels] becomes a label."""
    for name in ("labels", "template"):
        table = settings.get(name)
        for key, value in table.items() if isinstance(table, dict) else ():
            if key not in settings and _is_setting(key, value):
                raise ToolkitError(
                    f"`{key}` stands below [{name}], so TOML reads it as part of that table. Move it above that "
                    f"line. If it does belong there, also set `{key}` above."
                )
            if isinstance(value, dict):
                raise ToolkitError(f"In [{name}], a name that begins {key!r} has a full stop. Put the name in quotes.")
            if key == "instruction" and key not in settings:
                log.warning("`instruction` stands below [%s], and so is a label. If it is not one, move it up.", name)


def _toml_fault(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
    hint = next((hint for sign, hint in _HINTS if re.search(sign, f"{line}\n{error}")), "Text needs straight quotes.")
    quoted_line = f": {line[:100]}" if line else ""
    return f"{error}{quoted_line}. {hint}"


def read_task(path: Path) -> Task:
    """Read a task file.

    Args:
        path: The TOML file.

    Returns:
        The task.

    Raises:
        ToolkitError: If the file is missing or wrong. The message names the file, the cause and the remedy.
    """
    text = read_text(path)
    try:
        settings = tomllib.loads(text)
        _check_placement(settings)
        task = task_from(settings)
        examples = task.demonstrations.examples if task.demonstrations else ""
        if not f"{task.model}{task.encoder}{examples}".isprintable():
            raise ToolkitError(f"a path holds a control character. {_BACKSLASH}")
        return task
    except tomllib.TOMLDecodeError as error:
        raise ToolkitError(f"{path} is not valid TOML: {_toml_fault(text, error)}") from None
    except ToolkitError as error:
        raise ToolkitError(f"{path}: {error}") from None


def _to_builtin(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy's and pandas' arrays, strings and numbers
        return value.tolist()
    raise ToolkitError(f"A task holds texts, numbers, lists and dicts, and {value!r} is none of those.")


def given_task(source: Task | str | os.PathLike[str]) -> tuple[Task, Path | None]:
    """Check a task that a user gave.

    Args:
        source: A task, or the path of a task file.

    Returns:
        The task, and its file if it has one.

    Raises:
        ToolkitError: If the task is wrong.
    """
    if isinstance(source, Task):  # Its constructor checks values, but not their types.
        return task_from(msgspec.to_builtins(source, enc_hook=_to_builtin)), None
    return read_task(local_path(source)), local_path(source)


def model_of(model: str, task_file: Path | None) -> str:
    """Resolve a task's name for a model.

    Args:
        model: A hub model's name, or a folder.
        task_file: The file that folders are relative to, if the task has one.

    Returns:
        The folder's path if it exists, and otherwise the name.

    Raises:
        ToolkitError: If the name is plainly a folder's, and that folder does not exist.
    """
    folder = (task_file.parent if task_file else Path()) / Path(model).expanduser()
    if folder.is_dir():
        return str(folder)
    if Path(model).is_dir() or model.startswith((".", "/", "~")):
        relative = f" Paths are relative to {task_file}." if task_file else ""
        raise ToolkitError(f"The model folder {folder} does not exist.{relative}")
    return model


def read_words(path: Path) -> list[str]:
    """Read a file with one word a line, or raise a `ToolkitError` if it holds none."""
    if words := [line.strip() for line in read_text(path).split("\n") if line.strip()]:
        return words
    raise ToolkitError(f"{path} holds no words. Write one a line.")
