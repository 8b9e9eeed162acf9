"""These tests cover which rented GPUs a request accepts, and the labels that their nodes get."""

from dataclasses import fields

import pytest

from burstlane.engines.slurm.defaults import Defaults
from burstlane.engines.slurm.jobs import AdminComment, Mark, OriginalSettings, SlurmJob
from burstlane.engines.slurm.labels import GpuNames, meets
from burstlane.engines.slurm.needs import rented_needs, what_it_waits_for
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.fleet import Shape
from burstlane.model.gpus import Gpus, parse_gpus
from tests.engines.slurm.test_listings import node

NAMES = GpuNames.of(
    [
        node("Gres=gpu:a100:4,gpu:1g.10gb:2 AvailableFeatures=ampere,rack3"),
        node("Gres=gpu:a100_80gb:4"),
        node("Gres=gpu:2 AvailableFeatures=h100"),
    ],
    SlurmSettings(gpu_types={"ampere": "A100"}, burst_features=("avx512",)),
)
OFFERS = ("T4", "L40S", "A100", "A100-80GB", "H100", "a100_1g.10gb")


def job(**cells):
    blank = {field.name: "" for field in fields(SlurmJob)}
    return SlurmJob(**blank | {"state": "PENDING", "user": "nobody", "work_dir": "/"} | cells)


@pytest.mark.parametrize(
    ("gres", "constraint", "accepted"),
    [
        ("gpu:1", "", ["A100", "A100-80GB", "H100"]),
        ("gpu:1", "avx512", ["A100", "A100-80GB", "H100"]),
        ("gpu:a100:1", "", ["A100"]),
        ("gpu:a100_80gb:1", "ampere&avx512", ["A100-80GB"]),
        ("gpu:1", "ampere|h100", ["A100", "A100-80GB", "H100"]),
        ("gpu:1", "[(h100|rack3)*2]", ["H100"]),
        ("gpu:1g.10gb:1", "", ["a100_1g.10gb"]),
    ],
)
def test_what_is_rented_carries_what_was_asked_for(gres, constraint, accepted):
    asking = job(tres_per_node=f"gres:{gres}", features=constraint)
    needs = rented_needs(asking, Defaults(), NAMES, [Gpus(1, "A100")], marked=False)
    shapes = {name: Shape.of(parse_gpus(name), None, 8, 0, 0) for name in OFFERS}
    chosen = [name for name in OFFERS if any(one.accepts(shapes[name]) for one in needs.gpus)]
    assert chosen == accepted
    for labels in (NAMES.labels_for(shapes[name]) for name in chosen):
        assert asking.gpu_type in (None, labels.gres_type) and meets(constraint, labels.features)


@pytest.mark.parametrize(
    ("gres_type", "constraint"), [(None, "rack3"), ("a100", "h100"), ("v100", "")]
)
def test_what_no_rented_node_would_carry(gres_type, constraint):
    assert NAMES.choices(gres_type, constraint) is None


@pytest.mark.parametrize(
    ("reason", "helps"),
    [
        ("Priority", True),
        ("Nodes required for job are DOWN, DRAINED or reserved", True),
        ("QOSMaxGRESPerUser", False),
        ("AssocGrpCPUMinutesLimit", False),
        ("BeginTime", False),
        ("SomethingNew", False),
    ],
)
def test_whether_more_nodes_would_help(reason, helps):
    assert (what_it_waits_for(job(reason=reason)) is None) == helps


def test_a_hold_after_our_release_is_not_ours():
    mark = Mark("i", "home", "k", OriginalSettings(0, "gpu", ""))
    held = {"priority": "0", "reason": "JobHeldUser", "comment": "burstlane"}
    comments = (AdminComment(), AdminComment(mark=mark, released=True), AdminComment(plain=True))
    ours = [job(**held, admin_comment=str(comment)).held_for_us for comment in comments]
    assert ours == [True, False, False]


def test_an_admin_comment_keeps_the_sites_words_and_takes_no_mark_from_a_note():
    comment = AdminComment("billing=7", plain=True, note="'burstlane-run:i:home:k:0:gpu:' is wrong")
    assert AdminComment.parse(str(comment)) == comment


@pytest.mark.parametrize(("shown", "code"), [("768", 3), ("3:0", 3), ("9", 137), ("0:9", 137)])
def test_exit_codes_before_and_after_slurm_23_02(shown, code):
    assert job(wait_status=shown).ending.code == code
