"""This module has OpenTofu itself read exported Terraform."""

import os
import shutil
import subprocess

from tests.support.parts import REPOSITORY, missing

_PROVIDERS = REPOSITORY / ".tools/providers/plugins"


def tofu(folder, *arguments):
    program = shutil.which("tofu", path=f"{REPOSITORY}/.tools/opentofu/bin:{os.environ['PATH']}")
    if program is None:
        missing("OpenTofu (scripts/install-tofu.sh)")
    done = subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def parse(files, folder):
    """Check the syntax of {path: text}, and return each .tf file as data."""
    import hcl2

    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    tofu(folder, "fmt", "-recursive", "-write=false", "-no-color")
    if _PROVIDERS.exists():
        for root in {(folder / name).parent for name in files if name.endswith("main.tf")}:
            # Only from that folder, so no registry is asked.
            tofu(root, "init", "-backend=false", "-no-color", f"-plugin-dir={_PROVIDERS}")
            tofu(root, "validate", "-no-color")
    return {name: hcl2.loads(text) for name, text in files.items() if name.endswith(".tf")}
