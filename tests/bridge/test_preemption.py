"""A spot machine on Google Cloud, between stand-ins for its metadata service and for systemd."""

import json
import re
import shlex
import time
from dataclasses import replace

import pytest

from burstlane.bridge import booting, system
from burstlane.model.config.config import parse_config
from burstlane.system.json_files import read_json, write_json
from tests.bridge.test_enrolment import Booting
from tests.support.metadata import metadata_service, orders_on

# It notes what it was asked, and whether the node had drained when it was let go.
INHIBIT = '#!/bin/sh\ncd "${0%/*}"; cat; ls draining && echo "$@" >inhibited\n'


@pytest.mark.parametrize(
    ("market", "notice", "lasts_s"), [("spot", 30, 30), ("spot", "2m", 120), ("on-demand", 30, 30)]
)
def test_work_gets_the_whole_notice_that_the_pool_asks_for(
    market, notice, lasts_s, tmp_path, tmp_path_factory, monkeypatch
):
    (tmp_path / "systemd-inhibit").write_text(INHIBIT)
    (tmp_path / "systemd-inhibit").chmod(0o755)
    monkeypatch.setattr(system, "_PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setattr(
        booting.BootingMachine, "_set_up", lambda *_: None
    )  # It edits system files.
    lease = {"lease_end": time.time() + 3600, "drain_s": 100}

    def answer(method, path, headers):
        return 200, json.dumps(lease) if path.endswith("/sync") else "TRUE"

    with metadata_service(answer) as url:
        london = {"cloud": "gcp", "region": "europe-west2", "max_gpus": 8}
        london |= {"notice": notice, "metadata_url": url}
        pools = {"home": {"engine": "slurm"}, "london": london}
        config = parse_config(json.dumps({"pools": pools, "server": {"store": "/s"}}), "c.yaml")
        world = Booting(tmp_path_factory.mktemp("server"))
        node = replace(world.node, offer=replace(world.node.offer, market=market))
        facts = re.search(r"^FACTS=(.*)$", world.grant(node, config), re.MULTILINE)[1]
        (tmp_path / "facts.json").write_text(shlex.split(facts)[0])
        boot = {"node": node.id, "contact": {"url": url, "token": "t", "address_file": None}}
        boot |= lease | {"attempts_dir": str(tmp_path)}
        welcome = {"boot": boot, "cloud": orders_on("gcp"), "tunnel": None}
        write_json(tmp_path / "welcome.json", welcome)
        booting.BootingMachine(tmp_path).live()

    reason, grace_s = read_json(tmp_path / "draining")
    assert reason == "reclaimed" and lasts_s / 4 < grace_s < lasts_s
    if market == "spot":
        assert "--what=handle-power-key" in (tmp_path / "inhibited").read_text()
    else:
        assert not (tmp_path / "inhibited").exists()
