"""Which files a run makes, in which formats, and how its answers become those files."""

import os
from pathlib import Path

from toolkit.corpus import jsonl
from toolkit.corpus.formats import FORMATS, TABLES, Name, is_stream
from toolkit.corpus.inputs import Input
from toolkit.corpus.source import Source, module_for, rows_of
from toolkit.corpus.spool import Spool
from toolkit.errors import ToolkitError, UsageError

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


def _default_path(source: Source, extension: str | None) -> Path:
    file, root = source.files[0], source.root
    if root:
        beside = source.path and source.path.is_dir()
        return Path(os.path.relpath(root.with_name(f"{root.name}.labeled") if beside else root / "labeled"))
    if not source.is_file or is_stream(file.path):
        return Path("-")
    return file.path.with_name(str(_name_like(file, extension)._replace(stem=f"{file.parts.stem}.labeled")))


def without_earlier_output(source: Source) -> Source:
    """The corpus less its default output folder, which a pattern such as `**` matches once a run has written it."""
    if not source.root or not (folder := _default_path(source, None)).is_dir():
        return source

    def unextended(path: Path) -> Path:
        return path.parent.resolve() / Name.of(path).stem

    present = {unextended(file.path) for file in source.files}
    labelled = {file for file in source.files if unextended(folder / source.relative(file)) in present}
    if not labelled:  # The folder mirrors nothing, so it is the user's own.
        return source
    return source.only([file for file in source.files if file in labelled or not _lies_in(file.path, folder)])


class Output:
    """JSON Lines is written as rows are labelled. All else is assembled at the end, from input and answers."""

    def __init__(self, source: Source, path: Path | None, extension: str | None = None) -> None:
        self.path = _default_path(source, extension) if path is None else path
        self.is_stream, name = is_stream(self.path), Name.of(self.path)
        names_file = name.format or name.compression
        self.is_folder = bool(source.root) and not self.is_stream and (self.path.is_dir() or not names_file)
        self._files, first = source.files, source.files[0]
        if self.is_folder:
            self.names = [
                Path(source.relative(file)).with_name(str(_name_like(file, extension))) for file in source.files
            ]
        else:
            self.names = [Path(self.path.name)]
        format = "jsonl" if self.is_stream else _format(name, first)
        self.is_assembled = self.is_folder or format != "jsonl"
        if extension and not self.is_folder and _name_like(first, extension).format != (name.format or "jsonl"):
            raise UsageError(f"-o {self.path} is not {extension}. Name a file of that format, or drop --output-format.")
        if not self.is_stream:
            self._check_formats(source, format)
            self._check_places(source, is_default=path is None)

    @property
    def targets(self) -> list[Path]:
        return [self.path / name for name in self.names] if self.is_folder else [self.path]

    def _check_formats(self, source: Source, format: str) -> None:
        if self.is_assembled and not source.is_file:
            raise UsageError("Piped input is read only once, so its output is JSON Lines. Name a .jsonl file with -o.")
        if self.is_assembled and source.root and not self.is_folder:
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
        if self.path.is_dir() and not self.is_folder:
            raise ToolkitError(
                f"The output {self.path} is a folder. Name a file, such as {self.path / 'labeled.jsonl'}."
            )
        if self.is_folder and self.path.is_file():
            raise ToolkitError(
                f"Several files give a folder, and {self.path} is a file. Choose another output with -o."
            )
        if not self.path.resolve().parent.is_dir():
            raise ToolkitError(f"The folder {self.path.parent} does not exist. Create it, or choose another output.")
        around = [folder for folder in source.folders if _lies_in(self.path, folder)]
        # A later run passes over a default output, and would read any other.
        if around and (not is_default or any(_lies_in(file.path, self.path) for file in self._files)):
            raise UsageError(f"The output {self.path} lies in the input, {around[0]}. Choose another output with -o.")
        inputs = {_identity(file.path): file for file in self._files if file.name != "standard input"}
        makers: dict[Path, Input] = {}
        for file, target in zip(self._files, self.targets, strict=False):
            if target.exists() and (same := inputs.get(_identity(target))):
                raise UsageError(f"The output is the input, {same.name}. Choose another output with -o.")
            if (other := makers.setdefault(target, file)) is not file:
                raise UsageError(f"{other.name} and {file.name} would both give {target}. Rename one.")

    def assemble(self, answers: Spool, folder: Path) -> None:
        """Write the files into `folder`, under their `names`."""
        for file, name in zip(self._files, self.names, strict=True):
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            format = _format(Name.of(path), file)
            if format in ("jsonl", "json"):
                pairs = answers.beside(rows_of(file))
                jsonl.write(path, format == "json", (jsonl.extend(row, added, answers.keep) for row, added in pairs))
            elif format == "parquet" and file.format != "parquet":
                from toolkit.corpus import schema

                own = (row.fields or {} for row in rows_of(file))
                schema.write(path, own, answers.beside(rows_of(file)), answers.keep, answers.columns)
            else:
                module_for(format).extend(file, answers, path)


def _lies_in(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
