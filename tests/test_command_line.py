"""What holds for every command: repeated options, how labels were read, control characters and abrupt ends."""

import signal
import subprocess
import sys
import threading

import pytest
from typer.core import TyperOption
from typer.main import get_command
from typer.testing import CliRunner

from tests.conftest import read_output, write_corpus
from toolkit.cli import commands, main

COMMANDS = get_command(commands.app).commands


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the entry point in this process, and gives the exit status and all that was shown."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    write_corpus(tmp_path / "rows.jsonl", ["It was great."])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["toolkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_silently_takes_the_last_of_two_values(name):
    options = [option for option in COMMANDS[name].params if isinstance(option, TyperOption)]
    single_valued = [option for option in options if not option.multiple and not option.is_flag]
    assert single_valued
    for option in single_valued:
        result = CliRunner().invoke(commands.app, [name, f"{option.opts[0]}=1", option.opts[-1], "2"])
        assert result.exit_code == 2
        assert f"{option.opts[0]} is given as '1' and as '2'" in result.output


def test_an_option_may_be_repeated_with_the_same_value(run, nli):
    status, shown = run("label", "rows.jsonl", "--model", nli, "--model", nli, "--labels", "good", "--labels", "bad")
    assert status == 0
    assert "Labels (2): 'good', 'bad'." in shown


@pytest.mark.parametrize("empty", [("--none-label", ""), ("--labels", ","), ("--template", "")])
def test_an_empty_value_is_not_passed_over(run, nli, empty):
    status, shown = run("label", "rows.jsonl", "--model", nli, "--label", "good", "--label", "bad", *empty)
    assert status in (1, 2)
    assert "Error" in shown


def test_the_run_shows_how_it_read_a_file_of_labels(run, nli, tmp_path):
    (tmp_path / "labels.txt").write_text('Billing: refund\n# of seats\n"# of rooms"\n"Note: late": slow\n')
    _, shown = run("label", "rows.jsonl", "--model", nli, "--labels", "@labels.txt", "-o", "out.jsonl")
    assert "Labels (3): 'Billing', '# of rooms', 'Note: late'." in shown
    assert "'Billing' as 'refund', 'Note: late' as 'slow'" in shown
    assert "Passed over in labels.txt: '# of seats'" in shown
    assert list(read_output(tmp_path / "out.jsonl")[0]["pred_scores"]) == ["Billing", "# of rooms", "Note: late"]


@pytest.mark.parametrize("code", ["\x1b[31m", "\x1b]0;title\x07", "\x9b2J", "\u202e", "\r"], ids=ascii)
def test_control_characters_in_names_are_shown_as_text(run, nli, tmp_path, code):
    names = [f"a{code}good", f"a{code}bad"]
    corpus = write_corpus(tmp_path / f"a{code}.jsonl", [{f"a{code}body": "It was great.", "label": n} for n in names])
    labels = ("--model", nli, "--label", names[0], "--label", names[1])
    for arguments in (
        ("label", corpus, *labels, "--text-field", f"a{code}body"),
        ("evaluate", corpus, *labels),
        ("export", "task.toml", corpus),
        ("label", f"--a{code}"),
    ):
        _, shown = run(*arguments)
        assert f"a{code}" not in shown
    assert read_output(tmp_path / f"a{code}.labeled.jsonl")[0]["pred_label"] in names


def failing(error):
    def fail(*_, **__):
        try:
            raise error
        except MemoryError:
            raise RuntimeError("The worker failed.") from None

    return fail


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("std::bad_alloc")], ids=repr)
def test_running_out_of_memory_gives_a_message(run, monkeypatch, error):
    monkeypatch.setattr(commands, "app", failing(error))
    status, shown = run("label", "rows.jsonl")
    assert status == 1
    assert shown.startswith("Error: There is not enough memory.")


def test_a_bug_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr(commands, "app", failing(KeyError("bug")))
    with pytest.raises(KeyError):
        run("label", "rows.jsonl")


DURING_AN_IMPORT = """
import signal, sys, threading, weakref
signal.signal(signal.SIGINT, signal.default_int_handler)

def plain():
    signal.raise_signal(signal.SIGINT)

def in_a_native_module():
    try:
        plain()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None

def in_a_finaliser():
    reference = weakref.ref(set(), lambda _: plain())
    for _ in range(2000):
        threading.Event().wait(0.01)

def out_of_memory():
    raise MemoryError

class Finder:
    def find_spec(self, name, *_):
        if name == "typer":
            {}()

sys.meta_path.insert(0, Finder())
from toolkit.cli import main
main()
"""


@pytest.mark.parametrize(
    ("failure", "status"), [("plain", 130), ("in_a_native_module", 130), ("in_a_finaliser", 130), ("out_of_memory", 1)]
)
def test_an_abrupt_end_during_the_imports_gives_no_traceback(failure, status):
    script = DURING_AN_IMPORT.format(failure)
    result = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, timeout=60)
    assert result.returncode == status
    assert "Traceback" not in result.stderr


def test_a_quoted_label_may_hold_a_comma(run, nli):
    status, shown = run("label", "rows.jsonl", "--model", nli, "--labels", '"arts, culture",sports')
    assert status == 0
    assert "Labels (2): 'arts, culture', 'sports'." in shown
