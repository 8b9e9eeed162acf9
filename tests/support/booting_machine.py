"""This is a sandbox machine that never finishes booting, and so need not spend a second on
imports.
"""

import os
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / ".pid").write_text(str(os.getpid()))
    (folder / ".pid").replace(folder / "pid")
    while folder.exists() and not (folder / "end").exists():
        time.sleep(0.5)
