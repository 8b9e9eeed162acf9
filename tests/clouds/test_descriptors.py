"""A provider is one folder and one descriptor, and no other code names it."""

import ast
import re
from pkgutil import resolve_name

import pytest

from burstlane.model.providers.built_in import BUILT_IN_CLOUDS
from tests.support.parts import REPOSITORY

SOURCE = REPOSITORY / "src/burstlane"
REAL = [name for name, pool_type in BUILT_IN_CLOUDS.items() if pool_type.provider.is_real]
WORDS = {"aws", "amazon", "amazonaws", "gcp", "google", "googleapis", "azure", "microsoft"}
# These name a company's other products, which do not depend on where machines are rented.
ABOUT_SOMETHING_ELSE = {
    "clouds/list_prices.py": "the planner's fallback prices credit their source",
    "direct/admission.py": "a public service that tells a caller its address",
    "engines/kubernetes/gpu_kinds.py": "the node labels of managed Kubernetes",
    "formats/importers/source.py": "the makers of accelerators",
    "model/providers/cluster_presets.py": "which cloud each vendor's Kubernetes runs on",
    "model/wire/replica_urls.py": "hosts that no replica may be at",
    "model/workload/queues.py": "an example of a queue's URL",
    "model/workload/remote.py": "the secrets and hosts of teams' own buckets, by kind of URL",
    "model/workload/serving.py": "scaling presets, named after published guidance",
    "planner/history/formats/kubernetes.py": "the node labels of managed Kubernetes",
    "policy/scaling/": "scaling presets, named after published guidance",
    "queues/": "SQS",
    "storage/backends/bucket.py": "the names of obstore's classes",
    "storage/remote/team_bucket.py": "teams' own buckets, by kind of URL",
}


@pytest.fixture(scope="module")
def modules():
    return {
        file.relative_to(SOURCE).as_posix(): ast.parse(file.read_bytes())
        for file in SOURCE.rglob("*.py")
    }


def words_in(tree):
    """Return the words of a module's names and strings, leaving out its docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    texts = [
        value
        for node in ast.walk(tree)
        if node not in docstrings
        for _, value in ast.iter_fields(node)
        if isinstance(value, str)
    ]
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", " ".join(texts))}


def test_nothing_outside_a_providers_folder_names_it(modules):
    own = [f"{folder}{name}" for name in REAL for folder in ("clouds/", "model/providers/")]
    own.append("model/providers/built_in.py")
    naming = [path for path, tree in modules.items() if words_in(tree) & WORDS]
    assert [path for path in naming if not path.startswith((*own, *ABOUT_SOMETHING_ELSE))] == []
    for exception in ABOUT_SOMETHING_ELSE:
        assert any(path.startswith(exception) for path in naming), f"{exception} needs no exception"
    script = (SOURCE / "bridge/node.sh").read_text()
    assert not WORDS & set(re.findall("[a-z]+", re.sub(r"(?m)^\s*#.*", "", script).lower()))


def test_no_pools_engine_or_cloud_is_compared_with_a_name(modules):
    names = {*BUILT_IN_CLOUDS, "local", "slurm", "kubernetes"}
    comparisons = [
        f"{path}:{node.lineno}"
        for path, tree in modules.items()
        if not path.startswith(tuple(f"clouds/{name}/" for name in BUILT_IN_CLOUDS))
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        and re.search(r"(?<!args)\.(engine|cloud)$", ast.unparse(node.left))
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]
    assert comparisons == []


@pytest.mark.cloud
@pytest.mark.parametrize("cloud", REAL)
def test_every_reference_in_a_descriptor_leads_to_code(cloud):
    provider = BUILT_IN_CLOUDS[cloud].provider
    references = [provider.connector, provider.terraform, provider.notice_reader]
    references += [provider.bucket.locate, provider.bucket.options, *provider.price_feeds.values()]
    assert all(callable(resolve_name(reference)) for reference in references)
