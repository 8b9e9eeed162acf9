"""A restore does not bring a revoked token back."""

import shutil

import pytest

from tests.support.access import call, new_token
from tests.support.live import Live, until
from tests.support.policy import home

pytestmark = pytest.mark.slow

SECRET = {"value": "hunter22"}


def test_tokens_stay_revoked_after_each_kind_of_restore(tmp_path):
    live = Live(tmp_path)

    def statuses():
        url = f"{live.client.server()['url']}/v1/session"
        return [call(url, token=token).status for token in (kept, revoked)]

    def restore_from_nothing():
        live.command("down")
        for file in live.home.glob("*.db*"):
            file.unlink()
        live.command("restore", "backup.gz")

    try:
        live.up(pools={"home": home(gpus=0)})
        kept = new_token(live.client, "kept", default="member")
        revoked = new_token(live.client, "stolen", default="admin")
        for name in ("KEPT", "WITHDRAWN"):
            call(f"{live.client.server()['url']}/v1/secrets/default/{name}", "PUT", revoked, SECRET)
        live.command("backup", "backup.gz")
        live.command("secret", "delete", "WITHDRAWN", "--team", "default")
        live.command("token", "revoke", "stolen")

        restore_from_nothing()
        live.up()
        assert statuses() == [200, 401]
        listed = live.command("secret", "list").stdout
        assert "KEPT" in listed and "WITHDRAWN" not in listed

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
