"""An evaluation that appends to one file, and reads that file to see what is left."""

import json
import time
from pathlib import Path

results = Path("results.jsonl")
lines = results.read_text().splitlines() if results.exists() else []
done = {json.loads(line)["question"] for line in lines}
with results.open("a") as file:
    for question in range(40):
        if question not in done:
            time.sleep(0.1)
            print(json.dumps({"question": question, "answer": question**3}), file=file, flush=True)
            print("question", question)
