"""The exporter's process ends with its parent, and fetches no kernels."""

import subprocess
import sys
from pathlib import Path

import transformers
from filelock import FileLock

from toolkit_export import versions
from toolkit_export.checkpoint import load_checkpoint

CHILD = """
import sys, threading
from pathlib import Path
from toolkit_export.process import end_with_parent
end_with_parent(Path(sys.argv[1]))
print("watching", flush=True)
print(input(), flush=True)
threading.Event().wait()
"""


def test_the_child_ends_when_the_parents_lock_is_released(tmp_path):
    (folder := tmp_path / "lock").mkdir()
    with FileLock(folder / "parent.lock") as lock:
        command = [sys.executable, "-c", CHILD, lock.lock_file]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert child.stdout.readline() == "watching\n"
        print("its input is its own", file=child.stdin, flush=True)
        assert child.stdout.readline() == "its input is its own\n"
        assert child.poll() is None
    assert child.wait(60) == 1
    assert not folder.exists()


def test_loading_asks_for_no_kernels(checkpoint, monkeypatch):
    folder = Path(checkpoint("llama"))
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS")
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use), False)
    assert not load_checkpoint(folder).model.use_kernels
    assert asked == ([False] if versions.INSTALLED_MAJOR >= 5 else [])
