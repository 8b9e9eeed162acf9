"""The tests in this folder get the real Kubernetes cluster as `cluster`."""

import pytest


@pytest.fixture
def cluster(kubernetes_cluster):
    return kubernetes_cluster
