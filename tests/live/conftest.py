"""Several modules of live tests each use one server of this kind."""

import pytest

from tests.support.live import Live
from tests.support.policy import burst, home, offer


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """Two nodes with two GPUs each at home. Work that asks for an H100 has to burst."""
    live = Live(tmp_path_factory.mktemp("live"))
    (live.folder / "claims").mkdir()
    (live.folder / "claims/rows.csv").write_text("names and addresses")
    (live.folder / "features.csv").write_text("numbers")
    live.env["BURSTLANE_SECRET_API_KEY"] = "hunter2-hunter2"
    datasets = {
        "claims": {"tier": "on-prem", "copies": {"home": "claims"}, "view": "features"},
        "features": {"tier": "open", "size": "1kB", "copies": {"home": "features.csv"}},
    }
    pools = {
        "home": home(gpus="A100:2", nodes=2),
        "london": burst(offer(type="h100", gpus="H100:1"), idle_timeout="1s", max_gpus=4),
    }
    yield live.up(pools=pools, datasets=datasets, teams={"default": {"default_tier": "open"}})
    live.close()
