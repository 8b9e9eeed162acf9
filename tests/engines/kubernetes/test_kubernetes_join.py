"""These tests cover the shipped join script. tests/vm/test_kubeadm.py runs it."""

import subprocess
from types import SimpleNamespace

import pytest

from burstlane.engines.kubernetes.checks import check_kubeadm
from burstlane.engines.kubernetes.kubeadm import kubeadm_script, read_join_command
from burstlane.model.config.kubernetes import Kubeadm, KubernetesSettings
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer, Shape

TOKEN, HASH = "abcdef.0123456789abcdef", f"sha256:{'a' * 64}"
# `kubeadm init` prints it on two lines.
PRINTED = (
    f"kubeadm join 10.0.0.10:6443 --token {TOKEN} \\\n\t--discovery-token-ca-cert-hash {HASH} \n"
)
OFFER = Offer("london", "g5.xlarge", "a", "spot", 1, Shape(1, "A10G", 0, 4000, 2**34, 0), 0)


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "command").write_text(PRINTED)
    return Kubeadm(command_file=str(tmp_path / "command"))


@pytest.mark.parametrize(("release", "form"), [("v1.30.9", "v1beta3"), ("v1.34.3", "v1beta4")])
def test_the_script_is_written_for_the_clusters_own_release(settings, release, form):
    assert read_join_command(settings) == ("10.0.0.10:6443", TOKEN, HASH)
    script = kubeadm_script(settings, release, "london-1", OFFER)
    assert f"VERSION={release}\n" in script and f"kubeadm.k8s.io/{form}" in script
    assert "NVIDIA=yes" in script
    subprocess.run(["sh", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize("release", ["v1.34.1-eks-113cf36", "v1.33.5-gke.1", "v1.34.1+k3s1"])
def test_a_cluster_that_kubeadm_did_not_make_is_refused(settings, release):
    api = SimpleNamespace(get=lambda path: {"gitVersion": release})
    (found,) = check_kubeadm(api, KubernetesSettings(kubeadm=settings), OFFER)
    assert found["level"] == "failure" and "kubeadm did not make it" in found["detail"]
    assert "`kubernetes.join`" in found["fix"]


def test_a_wrong_file_is_refused_and_never_quoted(settings, tmp_path):
    (tmp_path / "command").write_text(TOKEN)
    with pytest.raises(InputError, match="holds no join command") as refusal:
        read_join_command(settings)
    assert TOKEN not in str(refusal.value)
    with pytest.raises(InputError, match="can't be read"):
        read_join_command(Kubeadm(command_file=str(tmp_path / "absent")))
