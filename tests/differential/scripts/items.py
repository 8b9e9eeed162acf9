"""Batch inference with one file an item. It skips the items whose file is there."""

import hashlib
import time
from pathlib import Path

Path("results").mkdir(exist_ok=True)
for number in range(40):
    result = Path(f"results/{number // 10}/{number}.txt")
    if result.exists():
        continue
    result.parent.mkdir(exist_ok=True)
    time.sleep(0.07)
    with result.open("w") as file:
        for part in range(2):
            file.write(hashlib.sha256(f"{number}.{part}".encode()).hexdigest() * 200)
            time.sleep(0.015)
    print("item", number)
