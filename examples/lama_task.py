"""Write a task with LAMA's own templates, which may not be redistributed here.

python examples/lama_task.py relations.jsonl > lama.toml
"""

import json
import sys
from pathlib import Path

print('model = "google-bert/bert-base-cased"\ntemplate_by = "relation"\n\n[template]')
for relation in map(json.loads, Path(sys.argv[1]).read_bytes().splitlines()):
    template = relation["template"].replace("[X]", "{subject}").replace("[Y]", "{label}")
    print(f"{relation['relation']} = {json.dumps(template)}")
