"""Export checkpoints with Optimum and its transformers 4: `python -m tests.with_optimum FOLDER ...`.

Each export goes to FOLDER/export, or its refusal to FOLDER/refusal.txt.
"""

import sys
from pathlib import Path

from toolkit import ToolkitError
from toolkit_export import exporters
from toolkit_export.build import build_export

if __name__ == "__main__":
    del exporters.export_with_torch
    for folder in map(Path, sys.argv[1:]):
        (folder / "export").mkdir()
        try:
            build_export(folder, folder / "export")
        except ToolkitError as error:
            (folder / "refusal.txt").write_text(str(error))
