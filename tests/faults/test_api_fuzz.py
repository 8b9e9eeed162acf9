"""Schemathesis calls every route of a real server with what its description allows, and not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.parts import missing
from tests.support.policy import burst, home

pytestmark = pytest.mark.slow

CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"
# One would end the run, and the other read this machine's files.
LEFT_OUT = "^/v1/server/(stop|reload)$"


def test_no_request_makes_the_server_fail_or_stray_from_its_description(live):
    if not (program := Path(sys.executable).with_name("schemathesis")).exists():
        missing("schemathesis")
    live.up(
        pools={"home": home(gpus=0), "london": burst()},
        teams={"vision": {"budget": 10}},
        datasets={"claims": {"tier": "open", "copies": {"home": str(live.folder / "claims")}}},
    )
    live.submit("done", "echo words | tee $BURSTLANE_OUTPUT_DIR/out", datasets=[])
    # Names that exist, or few requests would get past a 404.
    names = {"name": "done", "team": "vision", "dataset": "claims", "pool": "home"}
    names["attempt"] = live.wait("done")["attempts"][0]["id"]
    settings = "".join(f'"path.{key}" = "{value}"\n' for key, value in names.items())
    (live.folder / "schemathesis.toml").write_text(f"[parameters]\n{settings}")

    depth = os.environ.get("FUZZ")
    options = {
        "header": f"Authorization: Bearer {(live.home / 'token').read_text()}",
        "checks": CHECKS,
        "exclude-path-regex": LEFT_OUT,
        "max-redirects": 0,
        "max-examples": depth or 3,
        "suppress-health-check": "all",
        "generation-database": "none",
        "warnings": "off",
        **({"phases": "coverage,fuzzing"} if depth else {"phases": "fuzzing", "seed": 1}),
    }
    done = subprocess.run(
        [program, "run", f"{live.client.server()['url']}/openapi.json", "--no-shrink"]
        + [f"--{key}={value}" for key, value in options.items()],
        cwd=live.folder,
        env=os.environ | {"no_proxy": "*"},
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    # The server still works, and no event was beyond it.
    live.wait(live.submit("after", "true", datasets=[]))
    assert [row for row in live.client.audit() if row["action"] == "error"] == []
