"""A restore brings back no revoked token, and no value that a secret has lost."""

import shutil

import pytest

from tests.support.access import call, new_token
from tests.support.live import Live, until
from tests.support.policy import home

pytestmark = pytest.mark.slow


def test_tokens_stay_revoked_after_each_kind_of_restore(tmp_path):
    live = Live(tmp_path)

    def statuses():
        url = f"{live.client.server()['url']}/v1/session"
        return [call(url, token=token).status for token in (kept, revoked)]

    def set_secret(name, value):
        url = f"{live.client.server()['url']}/v1/secrets/default/{name}"
        assert call(url, "PUT", revoked, {"value": value}).status == 200

    def restore_from_nothing():
        live.command("down")
        for file in live.home.glob("*.db*"):
            file.unlink()
        live.command("restore", "backup.gz")

    try:
        live.up(pools={"home": home(gpus=0)})
        kept = new_token(live.client, "kept", default="member")
        revoked = new_token(live.client, "stolen", default="admin")
        for name in ("KEPT", "WITHDRAWN", "ROTATED", "SET_AGAIN"):
            set_secret(name, "hunter22")
        set_secret("KEPT", "changed before the backup")
        live.command("backup", "backup.gz")
        set_secret("ROTATED", "changed after the backup")
        set_secret("SET_AGAIN", "hunter22")
        live.command("secret", "delete", "WITHDRAWN", "--team", "default")
        live.command("token", "revoke", "stolen")

        restore_from_nothing()
        live.up()
        assert statuses() == [200, 401]
        assert [secret["name"] for secret in live.json("secret", "list")] == ["KEPT", "SET_AGAIN"]
        assert "ROTATED deleted: it was changed or deleted" in live.command("audit").stdout

        # While the store can't be read, no token is believed.
        restore_from_nothing()
        record = live.home / "store/revoked"
        record.rename(tmp_path / "record")
        record.symlink_to(record)
        live.up()
        assert statuses() == [401, 401]
        (tmp_path / "mended").symlink_to(tmp_path / "record")
        (tmp_path / "mended").replace(record)
        until(lambda: statuses() == [200, 401])

        # Without the old store nobody can tell which were revoked, so all are.
        restore_from_nothing()
        shutil.rmtree(live.home / "store")
        live.up()
        assert statuses() == [401, 401]
        assert "2 restored tokens and sign-ins are revoked" in live.command("audit").stdout
    finally:
        live.close()
