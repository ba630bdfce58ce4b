"""A corpus as the user names it: its files or its stream, and the field that holds its text."""

import glob
import importlib
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack, cast

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import (
    Block,
    FileName,
    Input,
    Reading,
    ReadOptions,
    Row,
    as_text,
    check_options_apply,
    in_blocks,
)
from toolkit.errors import ToolkitError, UsageError
from toolkit.nested import text_paths
from toolkit.storage import INCOMPLETE, as_path, listed, remote

log = logging.getLogger(__name__)

# An unfinished run leaves these, and a pattern would match them on resuming.
_LEFTOVERS = (".parts", ".partial", ".checkpoint", ".tmp")
_HIDDEN = (".", "_", "~$", "README.", "LICENSE.")

StrPath = str | os.PathLike[str]

_MODULES = {
    "json": "arrays",
    "csv": "delimited",
    "tsv": "delimited",
    "parquet": "parquet",
    "xlsx": "workbook",
    "table": "frames",
}

_LETTER = r"[^\W\d_]"
_WORD = re.compile(rf"^\s*{_LETTER}+[.!?]?\s*$")
_PROSE = re.compile(rf"{_LETTER}\W*\s\W*{_LETTER}|[\u0e00-\u0eff\u3040-\u9fff]{{4}}")  # Some scripts have no spaces.
_SENTENCE = re.compile(r"(\S+\s+){2}\S|.*[.!?。]$|.{40}|[^\x00-\x7f]{8}")


class Listing(NamedTuple):
    """The files of a corpus."""

    files: list[Path]
    folders: list[Path]  # that were searched
    root: Path | None  # what a mirrored output mirrors; None where just one file was named


def _walk(folder: Path, skipped: set[Path], seen: set[Path]) -> Iterator[Path]:
    """Yield a folder and the folders below it, each once however many links lead to it."""
    if (folder / INCOMPLETE).exists():
        raise ToolkitError(f"{folder} is incomplete. Run the command that was writing it again, to finish it.")
    seen.add(folder.resolve())
    yield folder
    subfolders = (path for path in folder.iterdir() if path.is_dir())
    for child in sorted(subfolders, key=lambda path: (path.is_symlink(), path)):
        is_repeat = child.resolve() in seen or child.resolve() in folder.resolve().parents
        if child.name.startswith(_HIDDEN) or child.suffix == ".parts" or (child.is_symlink() and is_repeat):
            skipped.add(child)
        else:
            yield from _walk(child, skipped, seen)


def _in_folder(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    for parent in _walk(listed(folder), skipped, set()):
        for path in sorted(path for path in parent.iterdir() if not path.is_dir()):
            is_hidden = path.name.upper().startswith(_HIDDEN)
            if FileName.of(path).format and not is_hidden:
                yield path
            elif FileName.of(path).format or not is_hidden:  # Markers such as _SUCCESS hold no data.
                skipped.add(path)


def _matches(pattern: Path, skipped: set[Path]) -> list[Path]:
    if url := remote(pattern):
        pattern = cast(Path, url.pinned())
    if pattern.exists() or glob.escape(str(pattern)) == str(pattern):
        return [pattern]
    matched: Any = url.matches(lambda folder: _walk(folder, skipped, set())) if url else _glob(pattern, skipped)
    found = sorted(set(matched) - skipped if url else set(matched))
    if not found:
        raise ToolkitError(f"No file matches {pattern}. Check the pattern.")
    skipped.update(path for path in found if path.suffix in _LEFTOVERS)
    return [path for path in found if path.suffix not in _LEFTOVERS]


def _glob(pattern: Path, skipped: set[Path]) -> Iterator[Path]:
    """Yield a pattern's matches. The glob module's own `**` would follow links round a loop."""
    split = pattern.parts.index("**") if "**" in pattern.parts else len(pattern.parts)
    for path in map(Path, glob.glob(str(Path(*pattern.parts[:split])))):  # noqa: PTH207  It may be absolute.
        if split == len(pattern.parts):
            yield path
        elif path.is_dir():
            for folder in list(_walk(path, skipped, set())):
                below = _glob(Path(glob.escape(str(folder)), *pattern.parts[split + 1 :]), skipped)
                yield from (match for match in below if match not in skipped)


def list_files(named: Sequence[Path]) -> Listing:
    """List the files of a corpus, each once, and warn of those that are passed over.

    Args:
        named: Files, folders and patterns, or `-` alone for standard input.

    Raises:
        ToolkitError: A pattern matches nothing, there is no file, or a pipe is named among files.
    """
    if len({str(path).split("/")[0] + path.parts[0] if remote(path) else "" for path in named}) > 1:
        raise UsageError("The inputs lie in different places. Name files of one bucket or host, or only local ones.")
    skipped: set[Path] = set()
    matches = [path for pattern in named for path in _matches(pattern, skipped)]
    if len(named) == 1 and matches == [*named] and not named[0].is_dir():
        return Listing(matches, [], None)
    found = [file for path in matches for file in (_in_folder(path, skipped) if path.is_dir() else [path])]
    if pipe := next((path for path in found if str(path) == "-" or (path.exists() and not path.is_file())), None):
        raise UsageError(f"{pipe} is a pipe, which cannot be read together with other inputs. Name only files.")
    files: dict[Path, Path] = {}
    for path in found:  # A file's real name is preferred to a link's.
        if path.resolve() not in files or path.resolve() == path.absolute():
            files[path.resolve()] = path
    if names := sorted(map(str, {*skipped, *found} - {*files.values()})):
        shown = ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
        log.warning("Passing over %s. To read one, name it, with --format if its extension does not tell.", shown)
    if not files:
        raise ToolkitError(
            f"There is no corpus file in {', '.join(map(str, named)) or 'an empty list'}. Check the path."
        )
    root = _common_folder([path if path.is_dir() else path.parent for path in matches])
    return Listing([*files.values()], [path for path in matches if path.is_dir()], root)


def _common_folder(folders: Sequence[Path]) -> Path:
    if url := remote(folders[0]):
        return cast(Path, url.common_folder(folders))
    return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))  # noqa: PTH100  Links stay.


def module_for(format: str) -> Any:
    """Return a format's reader and writer. It is imported on first use, so JSON Lines waits for no other library."""
    return importlib.import_module(f"toolkit.corpus.{_MODULES[format]}")


def _plain_text(file: Input, binary: Any) -> Iterator[Row]:
    return (Row.of(at, {"text": line.rstrip("\r\n")}) for at, line in enumerate(file.text(binary), 1) if line.strip())


def blocks_of(file: Input, row_groups: range | None = None) -> Iterator[Block]:
    """Yield a file's rows in blocks, some still unparsed. Of Parquet, `row_groups` reads only those groups."""
    with file.open() as binary:
        format = file.format if file.is_file else file.format_of(binary.peek(1))
        if format == "jsonl":
            yield from jsonl.read(file, binary)
        elif format == "txt":
            yield from in_blocks(_plain_text(file, binary), file.name)
        elif row_groups is None:
            yield from in_blocks(module_for(format).read(file, binary), file.name)
        else:
            yield from in_blocks(module_for(format).read(file, binary, row_groups), file.name)


def rows_of(file: Input) -> Iterator[Row]:
    """Yield a file's rows, parsed."""
    return (jsonl.parse(row) for block in blocks_of(file) for row in block.rows)


class Source:
    r"""A corpus, with how to read it.

    Every command and function that reads rows follows these rules.

    Formats:
        jsonl    `.jsonl`, `.ndjson`, any unknown extension, or a pipe. A line that is no object is an error row.
        json     `.json`: an array of objects or strings, or objects that span lines.
        csv tsv  `.csv`, `.tsv`. Every cell is text, so `007` and `NA` stay as they are.
        parquet  `.parquet`, `.pq`.
        xlsx     `.xlsx`, `.xlsm`. A formula gives its saved value, or its own text where none was saved. Of several
                 visible sheets with content, one must be named, unless just one has a `text` column.
        txt      `.txt`: one row a line, in the field `text`. A file with tabs in every line needs `format`.

    The text formats may end in `.gz` or `.zst`. A `.json` or `.txt` file that holds JSON Lines is read as that, and so
    is a `.txt` table with a `text` column. Byte-order marks, CRLF and blank lines are fine. An encoding other than
    UTF-8 is never guessed.

    The text is the field `text` in any letter case, or else the only column of prose, in which a third of the sampled
    values have several words. Where that is in doubt, or the heading could itself be a text, the run stops and lists
    the columns. A field may also be a path, though a key that itself holds a dot is tried first:

        data.text           A key of an object.
        messages.0.content  A list's first item, also written `messages[0].content`. The last item is -1.
        reviews.body        That key in every item of a list, joined by line breaks.
        messages            A list of texts or chat messages, joined likewise. A message's text is its `content`,
                            `parts`, `text`, `value` or `message`. Roles, images and tool calls are left out.

    Tables:
        - The delimiter (comma, semicolon, bar or tab) and the quote are those that give the first 64 kB an even width.
          A tie is refused, and so are quotes that join lines which could each be a row, until `quote` settles them.
        - `delimiter` is one character, `tab`, or `\x01` for Hive's.
        - The header is the first line. Up to five titles of one cell each, above a header with a `text` column, are
          left out with a warning. Other titles need `header_line`.
        - A header without a `text` column is refused if it looks like the rows below it, until `no_header` or
          `header_line` settles it.
        - A column without a name is `columnN`, and the second of two with one name is `NAME_N`, where N is its place.
        - An empty row keeps its place as an error row, so that a join by position holds. Blank lines, and empty rows
          after the last, are no rows. A short row is filled with nulls, and one with too many cells is an error row.

    A folder gives every file below it that has a known extension, except READMEs, licences, and names that start with
    `.`, `_` or `~$`. A warning names what is passed over. Links are followed, and each file is read once. The files are
    one corpus, with one sample and one plan, and they must lie in one bucket or on one host.

    Limits:
        - A row may take 16 MiB, also as JSON. A file with a larger one is refused, with the line.
        - A row with over 500 levels of nesting, or over 1,000,000 lists and objects, is an error row.
        - A CSV may have 16,384 columns.
        - A workbook may take 1 GiB unpacked, one of its cells 4 MiB, and its styles 32 MiB.
        - A Parquet row group may take 416 MiB uncompressed, or more if its columns' first pages total at most 128 MiB.
        - Of a text that is cut to the model's length, only the first 500,000 characters are tokenised.

    Args:
        path: A file, a folder or a pattern, here or as a URL; several of those; or `-` for standard input.
        shares_options: Whether the options are for other corpora too, so that some need not apply to this one.
        **reading: The options that settle an ambiguous file, such as `encoding` or `delimiter`.

    Raises:
        ToolkitError: A path does not exist, or holds no corpus file, or an option applies to none of the files.

    Example:
        >>> toolkit.evaluate(toolkit.Source("check.csv", encoding="cp1252"))
    """

    def __init__(
        self, path: StrPath | Sequence[StrPath], *, shares_options: bool = False, **reading: Unpack[ReadOptions]
    ) -> None:
        if len(getattr(path, "shape", ())) > 1:  # A table would pass for a list of its headings.
            raise UsageError("Give the path of a corpus, not a table. `label_table` labels a table in memory.")
        named = [*map(as_path, path)] if isinstance(path, Iterable) and not isinstance(path, str) else [as_path(path)]
        paths, self.folders, self.root = list_files(named)
        self.files = [Input(file, Reading(**reading)) for file in paths]
        self.path = named[0] if len(named) == 1 and str(named[0]) != "-" else None
        self.is_file = self.files[0].is_file
        if not shares_options:
            check_options_apply(self.files)

    @property
    def name(self) -> str:
        """What a message calls the corpus."""
        return str(self.path or (f"{len(self.files):,} files" if self.root else self.files[0].name))

    @property
    def size(self) -> int:
        """The bytes in all its files, or 0 for a stream."""
        return sum(file.size for file in self.files)

    def only(self, files: list[Input]) -> Self:
        """Return the corpus of some of its files, under the same root."""
        fewer = copy(self)
        fewer.files = files
        return fewer

    def relative(self, file: Input) -> str:
        """Return a file's path below the corpus's root."""
        if self.root and remote(self.root):
            return file.path.relative_to(self.root).as_posix()
        return Path(os.path.relpath(file.path, self.root)).as_posix()

    def check_unchanged(self) -> None:
        """Raise ToolkitError if a file may have changed since it was listed."""
        paths: list[Any] = [file.path for file in self.files]
        if url := remote(paths[0]):
            paths = url.looked_up_again(paths)
        for file, path in zip(self.files, paths, strict=True):
            file.check_unchanged(path)

    def where(self, row: Row) -> str:
        """Return a row's file and line, for a message."""
        return row.place if row.file else f"{self.name}, {row.place}"

    def records(self) -> Iterator[Row]:
        """Yield every row in order, some still unparsed."""
        for file in self.files:
            for block in blocks_of(file):
                for row in block.rows if self.root else ():
                    row.file = file.name
                yield from block.rows

    def rows(self) -> Iterator[Row]:
        """Yield every row in order, parsed."""
        return map(jsonl.parse, self.records())


def find_text_field(
    source: Source, rows: Sequence[Row], fields: Sequence[str], given: str | None, besides: str = ""
) -> str | None:
    """Decide which field a task's `{text}` reads.

    Args:
        source: The corpus.
        rows: A sample of its rows.
        fields: The fields that the task reads.
        given: The field that the user named, if any.
        besides: The field of the gold labels, which is not the text. Nor are an earlier run's answers.

    Returns:
        The `text_field` for a `FieldReader`: the given one, None for `text`, or else the only text column.

    Raises:
        ToolkitError: If no column or several could be meant. The message lists them.
    """
    names = dict.fromkeys(name for row in rows for name in row.fields or ())
    has_text = any(name.strip().lower() == "text" for name in names)
    if given is not None or tuple(fields) != ("text",) or not names or has_text:
        return given
    candidates = _text_columns(rows, excluded={besides.casefold(), *_prediction_columns(names)})
    header_in_doubt = any(name in file.doubtful_headings for name in candidates for file in source.files)
    nested_paths = _nested_text_paths(rows, candidates)
    if len(candidates) == 1 and not header_in_doubt and not nested_paths:
        log.info("Reading the text from %r.", candidates[0])
        return candidates[0]

    remedy = "Name the text's field with --text-field"
    if nested_paths:
        remedy += f", such as {_listed(nested_paths[:8])}"
    if header_in_doubt:
        remedy += ", or add --no-header if the first row is data"
    if nested_paths:
        remedy += ". If a field lists the rows, name it with --rows-field"
    raise ToolkitError(f"{source.name} has no field 'text'; it has {_listed(list(names)[:50])}. {remedy}.")


def _prediction_columns(names: Collection[str]) -> set[str]:
    """Return the columns that earlier runs may have added, whatever their prefix."""
    names = {name.strip().casefold() for name in names}  # A spreadsheet may have changed the headings' letter case.
    prefixes = [name.removesuffix("label") for name in names if name.endswith("_label")]
    prefixes = [prefix for prefix in prefixes if f"{prefix}score" in names]
    return {prefix + name for prefix in prefixes for name in ("label", "scores", "error", "raw", "by", "likely")}


def _text_columns(rows: Sequence[Row], excluded: set[str]) -> list[str]:
    prose, words, sentences = (
        [name for name in _columns_matching(pattern, rows) if name.strip().casefold() not in excluded]
        for pattern in (_PROSE, _WORD, _SENTENCE)
    )
    # Two words may be a person's name, so they are no likelier to be the text than a column of single words.
    return prose if set(prose) & set(sentences) else list(dict.fromkeys(prose + words))


def _columns_matching(pattern: re.Pattern[str], rows: Sequence[Row]) -> list[str]:
    """Return the fields in which a third of the texts match. Lists and objects count, as the text may be inside."""
    texts = Counter[str]()
    matches = Counter[str]()
    for row in rows:
        for name, value in (row.fields or {}).items():
            if isinstance(value, str | list | dict) and (text := as_text(value).strip()):
                texts[name] += 1
                matches[name] += bool(pattern.search(text[:500]))
    return [name for name in texts if 3 * matches[name] >= texts[name]]


def _nested_text_paths(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    """Return the paths to the texts of those fields that hold lists or objects."""
    paths: dict[str, None] = {}
    for row in rows:
        for name in names:
            value = (row.fields or {}).get(name)
            if isinstance(value, list | dict):
                paths |= dict.fromkeys(list(text_paths({name: value})) or [name])
    return list(paths)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name if len(name) <= 40 else f"{name[:40]}…") for name in names)
