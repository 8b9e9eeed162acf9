"""Which certificates a supervisor accepts from a bucket, on a system that is not the server's."""

import sys

import pytest
import trustme

from burstlane.storage.backends import servers


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    """OpenSSL's own places are empty, as for a Python from Red Hat or conda on Ubuntu."""
    for name in ("roots", "image"):
        trustme.CA(organization_name=name).cert_pem.write_to_path(tmp_path / f"{name}.pem")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(servers, "_SYSTEM_ROOTS", ("/absent", str(tmp_path / "image.pem")))

    def names(authorities=None):
        found = servers.trusting.__wrapped__(authorities).get_ca_certs()
        return {certificate["subject"][0][0][1] for certificate in found}

    return names


def test_a_packed_supervisor_trusts_the_servers_roots_and_its_images(trusted, tmp_path):
    assert trusted() == {"roots", "image"}
    (tmp_path / "roots.pem").unlink()
    assert trusted() == {"image"}


def test_a_pinned_authority_stays_the_only_one(trusted):
    assert trusted(trustme.CA(organization_name="ours").cert_pem.bytes().decode()) == {"ours"}
