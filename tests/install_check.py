"""Install the project as a user would, in new environments outside the checkout, and label with it.

    python -m tests.install_check [PYTHON ...]

Each PYTHON is a further interpreter to try the base install on. This needs git, uv, a package index and the
Hugging Face Hub, and downloads the newest torch, which takes several gigabytes.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from tests import tiny

ROOT = Path(__file__).parents[1]
TASK = 'model = "model"\ntemplate = "{text} It was {label}."\nlabels = ["great", "terrible"]\n'
TEXTS = ["It was good.", "It was slow.", "This example is about sports."]
STACK = ("torch", "transformers", "sentence-transformers", "datasets")
OPEN_GPU = "import pathlib, toolkit.backends.devices as d; d.Cuda((0,)).open(pathlib.Path('absent.onnx'), 0)"
ASK_FOR_HNSW = "import sys, toolkit.extras as e; sys.exit(f'`{e.install_command(\"hnsw\")}`')"


def check(holds: object, claim: str, details: object = "") -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}\n{details}")
    print(f"ok: {claim}", flush=True)


def run(*command: object, status: int = 0, **variables: str) -> str:
    """What the command printed, on either stream."""
    words = list(map(str, command))
    done = subprocess.run(
        words, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != status:
        sys.exit(f"FAILED: {shlex.join(words)} ended with {done.returncode}, not {status}\n{done.stdout}")
    return done.stdout


class Environment:
    def __init__(self, name: str, *requirements: object, python: str = sys.executable) -> None:
        self.name, self.python, self.toolkit = name, Path(name, "bin/python"), Path(name, "bin/toolkit").resolve()
        run("uv", "venv", "--python", python, name)
        self.install(*requirements)

    def install(self, *arguments: object) -> str:
        return run("uv", "pip", "install", "--python", self.python, *arguments)

    def pip(self, *arguments: object) -> str:
        """Run pip itself. A constraint from this machine's settings could make it change a version."""
        return run(self.python, "-m", "pip", *arguments, PIP_CONSTRAINT=os.devnull)

    def versions(self) -> dict[str, str]:
        return {package["name"]: package["version"] for package in json.loads(self.pip("list", "--format=json"))}

    def advice(self, *command: object) -> list[str]:
        """The arguments of the `pip install` that a failing command suggests."""
        message = run(*command, status=1)
        if not (found := re.search(r"`pip install (.+?)`", message)):
            sys.exit(f"FAILED: this message names no install command\n{message}")
        return shlex.split(found[1])

    def export(self) -> str:
        run(self.toolkit, "export", "-o", f"{self.name}.bundle", TOOLKIT_CACHE=f"{self.name}.cache")
        return f"{self.name}.bundle"

    def label(self, bundle: str) -> list[str]:
        run(self.toolkit, "label", "corpus.txt", "--bundle", bundle, "-o", "out.jsonl", "--overwrite")
        return [json.loads(line)["pred_label"] for line in Path("out.jsonl").read_text().splitlines()]


def build() -> Path:
    """The wheel, which is built from the sdist."""
    run("uv", "build", "--python", sys.executable, "--out-dir", "dist", ROOT)
    (wheel,), (sdist,) = Path("dist").glob("*.whl"), Path("dist").glob("*.tar.gz")
    tracked = set(run("git", "-C", ROOT, "ls-files").splitlines())
    with tarfile.open(sdist) as archive:
        junk = {name.partition("/")[2] for name in archive.getnames()} - tracked - {"PKG-INFO"}
    check(not junk, "the sdist holds only tracked files", junk)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    wanted = {name.removeprefix("export/") for name in tracked if name.startswith(("toolkit/", "export/"))}
    wanted |= {"toolkit/py.typed", "toolkit_export/py.typed"}
    check(packed == wanted, "the wheel holds both packages, with py.typed, and nothing else", packed ^ wanted)
    return wheel


def check_base(base: Environment, bundle: str, expected: list[str]) -> None:
    absent = "No module named 'torch'" in run(base.python, "-c", "import torch", status=1)
    python = run(base.python, "--version").strip()
    check(absent and base.label(bundle) == expected, f"the base install labels without torch, on {python}")
    run(base.toolkit, "sample", "out.jsonl", "--gold", "checked", "-o", f"{base.name}.xlsx")
    run(base.toolkit, "evaluate", "out.jsonl", "--gold", "pred_label", "--report", f"{base.name}.html")
    check(expected[0] in Path(f"{base.name}.html").read_text(), "it samples and evaluates")


def check_completion(base: Environment) -> None:
    (home := Path("home").resolve()).mkdir()
    variables = {"HOME": str(home), "PATH": f"{base.toolkit.parent}{os.pathsep}{os.environ['PATH']}"}
    typed = "COMP_WORDS=(toolkit label --bun); COMP_CWORD=2; _toolkit_completion toolkit; echo $COMPREPLY"
    offered = run("bash", "-c", f"toolkit --install-completion && source ~/.bashrc; {typed}", **variables)
    check(offered.split()[-1] == "--bundle", "completion installs and works in bash", offered)


def check_extras(base: Environment, bundle: str, expected: list[str]) -> None:
    for package, command in {
        "ray": (base.toolkit, "label", "corpus.txt", "--bundle", bundle, "--ray", "local"),
        "nvidia-cublas": (base.python, "-c", OPEN_GPU),
        "hnswlib": (base.python, "-c", ASK_FOR_HNSW),
    }.items():
        advice = base.advice(*command)
        plan = base.install("--dry-run", *advice)  # These would take gigabytes, or a compiler.
        check(f"+ {package}" in plan, f"`pip install {shlex.join(advice)}` would bring {package}", plan)
    base.install(*base.advice(base.toolkit, "export", "-o", "refused"))
    check(base.label(base.export()) == expected, "the wheel exports and labels after the install that it suggests")


def check_beside_newest_stack(name: str) -> None:
    """Install into an environment that has the newest libraries, and run the README's first command there."""
    environment = Environment(name, "pip", *STACK)
    before = environment.versions()
    environment.pip("install", f"{ROOT}[export]")
    changed = before.items() - environment.versions().items()
    stack = ", ".join(f"{package} {before[package]}" for package in STACK)
    check(not changed, f"installing [export] beside {stack} changes no version", changed)
    environment.pip("check")
    print("ok: `pip check` passes", flush=True)

    command = shlex.split(re.findall(r"^toolkit label .*", (ROOT / "README.md").read_text(), re.MULTILINE)[0], True)
    shutil.rmtree("examples", ignore_errors=True)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("*.labeled.*"))
    run(environment.toolkit, *command[1:], TOOLKIT_CACHE=f"{name}.cache")
    (output,) = Path("examples").glob("*.labeled.*")
    labels = [json.loads(line)["pred_label"] for line in output.read_text().splitlines()]
    rows = len(Path(command[2]).read_text().splitlines())
    check(len(labels) == rows and all(labels), f"the README's first command labels its {rows} rows")
    for folder in (name, f"{name}.cache"):
        shutil.rmtree(folder)


def check_optimum(wheel: Path, expected: list[str]) -> None:
    environment = Environment("optimum", f"{wheel}[optimum]")
    run(environment.python, "-c", "from toolkit_export.exporters import has_optimum; assert has_optimum()")
    check(environment.label(environment.export()) == expected, "[optimum] exports through Optimum, to the same labels")


def main(pythons: list[str]) -> None:
    os.environ.pop("PYTHONPATH", None)
    if links := os.environ.get("PIP_FIND_LINKS"):  # uv does not read pip's settings.
        os.environ.setdefault("UV_FIND_LINKS", ",".join(links.split()))
    tiny.save("model", "bert")
    Path("task.toml").write_text(TASK)
    Path("corpus.txt").write_text("\n".join(TEXTS))

    wheel = build()
    from_git = Environment("git", f"cloze-toolkit[export] @ git+{ROOT.as_uri()}")
    expected = from_git.label(bundle := from_git.export())
    check(len(expected) == len(TEXTS) and all(expected), "an install from a git URL exports and labels")
    for number, python in enumerate(pythons):
        check_base(Environment(f"other{number}", wheel, python=python), bundle, expected)
    check_base(base := Environment("wheel", wheel), bundle, expected)
    check_completion(base)
    check_extras(base, bundle, expected)
    check_optimum(wheel, expected)
    check_beside_newest_stack("stack")


if __name__ == "__main__":
    given = [str(Path(python).absolute()) if os.sep in python else python for python in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(given)
