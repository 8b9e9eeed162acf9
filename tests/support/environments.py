"""This module makes a real virtual environment, small enough to make in a moment."""

import subprocess
import sys
from pathlib import Path


def make_venv(folder):
    """It has a module `greeting`, and a program `greet` that says where that was found."""
    python = Path(sys.base_prefix, "bin", "python3")
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "greeting.py").write_text("print('hello from', __file__)\n")
    program = folder / "bin" / "greet"
    program.write_text(f"#!{folder}/bin/python\nimport greeting\n")
    program.chmod(0o755)
    return folder
