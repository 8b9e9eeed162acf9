"""A job that appends to an open file, rewrites a cursor beside it, and deletes what it has used."""

import json
import time
from pathlib import Path

state = Path("state")
cursor = state / "cursor.json"
if not cursor.exists():
    (state / "todo").mkdir(parents=True, exist_ok=True)
    for number in range(40):
        (state / "todo" / str(number)).touch()
first = json.loads(cursor.read_text())["next"] if cursor.exists() else 0
with Path("results.jsonl").open("a") as file:
    for number in range(first, 40):
        time.sleep(0.1)
        print(json.dumps({"number": number, "square": number**2}), file=file, flush=True)
        (state / "todo" / str(number)).unlink(missing_ok=True)
        cursor.write_text(json.dumps({"next": number + 1}))
        print("number", number)
