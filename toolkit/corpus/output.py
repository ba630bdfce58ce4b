"""Which files a run makes, where, and in which formats."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from toolkit.corpus.formats import BINARY, FORMATS, TABLES, Name, is_stream
from toolkit.corpus.inputs import Input
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError
from toolkit.storage import check_parent, default_output, lies_in, listed, remote

_FULL_RUN, _TRIAL = "labeled", "trial"  # the words in a default output's name
_ANY_INPUT = ("jsonl", "json", "parquet")


def _format(name: Name, file: Input) -> str:
    if name.format in (None, "txt") or (name.format, file.format) == ("json", "jsonl"):
        return "jsonl"
    return str(name.format)


def _name_like(file: Input, extension: str | None) -> Name:
    """What a file's output is called, but for its stem. Plain text has no room for answers."""
    if extension:
        name = Name.of(Path(f"stem.{extension.lstrip('.')}"))
        if name.stem != "stem" or name.format in (None, "txt"):
            choices = ", ".join(FORMATS[:-1])
            raise UsageError(f"Unknown output format {extension!r}. Use {choices}; for text, .gz or .zst may follow.")
        return name._replace(stem=file.parts.stem)
    fits = file.parts.format == "jsonl" or _format(file.parts, file) == file.format
    if fits and file.parts.extension.lower() not in ("", ".xlsm"):
        return file.parts
    return file.parts._replace(extension=".jsonl" if file.format == "txt" else f".{file.format}")


def _default_path(source: Source, extension: str | None, word: str) -> Path:
    file = source.files[0]
    if root := source.root:
        beside = source.path and source.path.is_dir()
        folder = default_output(root, f"{root.name}.{word}") if beside else default_output(root / word, word)
        return folder if remote(folder) else Path(os.path.relpath(folder))
    if not source.is_file or is_stream(file.path):
        return Path("-")
    return default_output(file.path, str(_name_like(file, extension)._replace(stem=f"{file.parts.stem}.{word}")))


def without_earlier_output(source: Source) -> Source:
    """Return the corpus less its default output folders, which a pattern such as `**` matches once they are written."""

    def without_extension(path: Path) -> Path:
        return path.parent.resolve() / Name.of(path).stem

    for word in (_FULL_RUN, _TRIAL):
        if not source.root or not (folder := _default_path(source, None, word)).is_dir():
            continue
        present = {without_extension(file.path) for file in source.files}
        labelled = {file for file in source.files if without_extension(folder / source.relative(file)) in present}
        if labelled:  # Otherwise the folder mirrors nothing, so it is the user's own.
            source = source.only([file for file in source.files if file in labelled or not lies_in(file.path, folder)])
    return source


class Output:
    """A run's output: a stream, a file, or a folder that mirrors the input's files.

    Args:
        source: The corpus.
        path: The output, or None for the default one.
        extension: The format of a default output, or of a folder's files.
        is_trial: Whether only a sample is labelled, which has a default name of its own.

    Attributes:
        resolved_path: The path behind any link. An unfinished run keeps its files beside it.
        names: The name of each file, within a folder where there is one.
        formats: The format of each file.
        is_joined: Whether all rows go into one JSON Lines file or stream.
        needs_input: Whether the input is read again for writing, since its values would not all survive as JSON.

    Raises:
        ToolkitError: The output cannot hold the input's values, or would replace the input.
    """

    def __init__(self, source: Source, path: Path | None, extension: str | None = None, is_trial: bool = False) -> None:
        self.path = _default_path(source, extension, _TRIAL if is_trial else _FULL_RUN) if path is None else path
        self.is_stream = is_stream(self.path)
        self._files = source.files
        name = Name.of(self.path)
        names_file = name.format or name.compression
        self.is_folder = bool(source.root) and not self.is_stream and (self.path.is_dir() or not names_file)
        self.resolved_path = self.path.resolve() if self.path.is_symlink() or self.is_folder else self.path
        self.names = [Path(self.path.name)]
        if self.is_folder:
            self.names = [Path(source.relative(f)).with_name(str(_name_like(f, extension))) for f in source.files]
        pairs = list(zip(map(Name.of, self.names), source.files, strict=False))
        self.formats = ["jsonl"] if self.is_stream else [_format(name, file) for name, file in pairs]
        self.is_compressed = any(name.compression for name, _ in pairs)
        self.is_joined = not self.is_folder and self.formats == ["jsonl"]
        self.needs_input = any(
            format in (*TABLES, "xlsx") or (format == "parquet" and file.format in BINARY)
            for format, file in zip(self.formats, source.files, strict=False)
        )
        if (
            extension
            and not self.is_folder
            and _name_like(source.files[0], extension).format != (name.format or "jsonl")
        ):
            raise UsageError(f"-o {self.path} is not {extension}. Name a file of that format, or drop --output-format.")
        if not self.is_stream:
            self._check_formats(source, self.formats[0])
            self._check_places(source, is_default=path is None)
        self._check_distinct()

    @property
    def targets(self) -> list[Path]:
        """The path of each file."""
        return self.files_in(self.path) if self.is_folder else [self.path]

    def files_in(self, folder: Path) -> list[Path]:
        """Return the path of each file in a folder, as that is now."""
        folder = listed(folder)
        return [folder / name for name in self.names]

    def _check_formats(self, source: Source, format: str) -> None:
        if not self.is_joined and not source.is_file:
            raise UsageError("Piped input is read only once, so its output is JSON Lines. Name a .jsonl file with -o.")
        if not self.is_joined and source.root and not self.is_folder:
            raise UsageError(
                f"Several files are joined only as JSON Lines. Name a folder with -o, and add --output-format {format}."
            )
        for file, name in zip(self._files, map(Name.of, self.names), strict=False):
            name.check()
            wanted = _format(name, file)
            if wanted not in (*_ANY_INPUT, file.format) and not (wanted in TABLES and file.format in TABLES):
                raise UsageError(
                    f"{name}: {wanted} cannot hold every value of {file.name} exactly. "
                    "Choose the input's own format, JSON Lines or Parquet."
                )

    def _check_places(self, source: Source, is_default: bool) -> None:
        check_parent(self.path, "choose another output")
        if self.path.is_dir() and not self.is_folder:
            raise ToolkitError(
                f"The output {self.path} is a folder. Name a file, such as {self.path / 'labeled.jsonl'}."
            )
        if self.is_folder and self.path.is_file():
            raise ToolkitError(
                f"Several files give a folder, and {self.path} is a file. Choose another output with -o."
            )
        around = [folder for folder in source.folders if lies_in(self.path, folder)]
        # A later run passes over a default output, and would read any other.
        if around and (not is_default or any(lies_in(file.path, self.path) for file in self._files)):
            raise UsageError(f"The output {self.path} lies in the input, {around[0]}. Choose another output with -o.")

    def _check_distinct(self) -> None:
        inputs = {_file_id(file.path, standard_stream=0): file for file in self._files}
        inputs.pop(None, None)
        makers: dict[Path, Input] = {}
        for file, target in zip(self._files, self.targets, strict=False):
            if same := inputs.get(_file_id(target, standard_stream=1)):
                raise UsageError(f"The output is the input, {same.name}. Choose another output with -o.")
            if (other := makers.setdefault(target, file)) is not file:
                raise UsageError(f"{other.name} and {file.name} would both give {target}. Rename one.")


def _file_id(path: Path, standard_stream: int) -> object:
    """Return what tells a regular file from all others, or None. `-` is whatever the shell has put behind a stream."""
    if remote(path):
        return path
    with suppress(OSError):
        status = os.fstat(standard_stream) if str(path) == "-" else path.stat()
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None
