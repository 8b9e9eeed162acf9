"""Batch inference with one file an item, which keeps its place with the library."""

import hashlib
import json
import os
import time
from pathlib import Path

from burstlane.checkpoint import FinishedItems

outputs = Path(os.environ["BURSTLANE_OUTPUT_DIR"])
with FinishedItems(total=40) as finished:
    for number in finished.pending(range(40)):
        time.sleep(0.1)
        digest = hashlib.sha256(b"%d" % number).hexdigest()
        (outputs / f"{number}.txt").write_text(digest * 200)
        print("item", number)
        finished.add(number, digest[:8])
    Path("summary.json").write_text(json.dumps(finished.results()))
