"""These tests use a cluster whose nodes share no folder with the server."""

import pytest

from tests.support.s3 import s3_environment, s3_location, s3_port  # noqa: F401

RUN = """
state=$BURSTLANE_CHECKPOINT_DIR/$RANK
[ $BURSTLANE_ATTEMPT = 1 ] && { cat note > $state; sleep 3; exit 1; }
echo resumed; cp $state $BURSTLANE_OUTPUT_DIR
"""


@pytest.mark.slurm
def test_code_logs_checkpoints_and_outputs_go_through_s3(slurm_cluster, s3_location, s3_port):  # noqa: F811
    live, variables = slurm_cluster.live, s3_environment(s3_port)
    live.env |= variables
    secret = "AWS_SECRET_ACCESS_KEY"
    live.env[f"BURSTLANE_SECRET_{secret}"] = variables.pop(secret)
    server = {"store": s3_location, "store_env": variables, "store_secrets": secret}
    live.up(**slurm_cluster.config | {"server": server})

    live.submit("job", RUN, {"note": "kept"}, nodes=2, retries=1, checkpoint="auto")

    assert [attempt["state"] for attempt in live.wait("job")["attempts"]] == ["failed", "succeeded"]
    assert live.log("job").count("resumed") == 2
    live.client.outputs("job", live.folder / "out")
    assert [(live.folder / "out" / rank).read_text() for rank in "01"] == ["kept", "kept"]
