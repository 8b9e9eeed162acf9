"""Whatever another program prints or has stored is read, or refused with an error of ours."""

import json
import math
import shutil
import zlib
from contextlib import suppress

import pytest
from hypothesis import strategies as st

from burstlane.books.bills import read_bill
from burstlane.checkpoint.format.layout import checksum
from burstlane.checkpoint.readers.catalog import list_checkpoints, verify
from burstlane.engines.slurm import jobs, nodes
from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.wire import readings
from burstlane.planner.history import read_history, summarise
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.manifests import ManifestLog, _with_checksum
from burstlane.storage.trees.tree import DamagedError
from burstlane.storage.trees.uploads import digest_of
from tests.support.checkpoints import noise, restore, save
from tests.support.fuzzing import damaged_data, damaged_text, fuzz
from tests.support.snapshots import Member

T0, T1, T3 = (f"2025-01-01T0{hour}:00:00" for hour in (0, 1, 3))
TABLES = (
    "JobID|User|State|Submit|Start|End|Elapsed|AllocTRES\n"
    f"7|ana|CANCELLED by 1|{T0}|{T1}|{T3}|02:00:00|cpu=8,gres/gpu:a100=4,mem=8G,node=2\n"
    f"8_1|bo|RUNNING|{T0}|{T0}|Unknown|1-00:00:00|gres/gpu=1\n",
    "; UnixStartTime: 1000000000\n1 0 5 3600 8 -1 -1 4 -1 -1 1 1 3 -1 -1 1 -1 -1\n",
    "timestamp, index, name, utilization.gpu [%], memory.used [MiB]\n"
    "2025/06/13 00:27:52.195, 0, Tesla V100, 40 %, 1 MiB\n"
    "2025/06/13 00:28:52.195, 0, Tesla V100, 90 %, 1 MiB\n",
    f"submit,duration,gpus,team\n{T0}Z,1h30m,2,a\n{T1}+01:00,90s,0.5,b\n",
    f"time,gpus,pending,capacity\n{T0},1,0,8\n{T1},4,2,8\n2025-01-01T02:00:00,0,0,8\n",
    f"TIMESTAMP,ContextTokens,GeneratedTokens\n{T0},48,10\n{T1},31,8\n",
)
DOCUMENTS = (
    {
        "status": "success",
        "data": {
            "resultType": "matrix",
            "result": [
                {"metric": {"__name__": name, "gpu": "0"}, "values": [[1.75e9, "2"], [1.76e9, "6"]]}
                for name in ("slurm_gpus_alloc", "DCGM_FI_DEV_GPU_UTIL")
            ],
        },
    },
    {
        "kind": "Pod",
        "metadata": {"name": "a", "namespace": "vision", "creationTimestamp": T0 + "Z"},
        "spec": {"containers": [{"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
        "status": {
            "containerStatuses": [
                {"name": "c", "state": {"terminated": {"startedAt": T1, "finishedAt": T3}}}
            ]
        },
    },
    {
        "jobs": [
            {
                "job_id": 4,
                "account": "a",
                "state": {"current": ["COMPLETED"]},
                "time": {"submission": 1.7e9, "start": 1.7e9, "end": 1.7e9 + 60, "elapsed": 60},
                "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 2}]},
            }
        ]
    },
    [{"submit": 0, "hours": 1, "gpus": 2}, {"submit": 60, "hours": 2, "gpus": 1}],
)
METRICS = """# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{model="a\\"b"} 3.0
vllm:time_to_first_token_seconds_bucket{le="0.5"} N
vllm:time_to_first_token_seconds_bucket{le="+Inf"} N0 1700000000
nv_inference_request_duration_us N00
nv_inference_request_success N
DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-1"} 40
0, GPU-1, 40
"""
SCONTROL = """PartitionName=gpu Default=YES State=UP MaxTime=1-00:00:00
NodeName=n CPUTot=64 RealMemory=1000 Gres=gpu:a100:8(S:0-1) GresUsed=gpu:a100:3 State=MIXED
"""
SQUEUE = (
    "7^RUNNING^None^1^ana^a^gpu^n[08-10,12],m^^2-4^8^cpu=8,mem=8G,gres/gpu=2^gres:gpu:a100:2^^^256^"
    "1^1700000000^1-12^^train^burstlane team=a^burstlane-run:i:home:k:0:gpu:^"
    "normal^a100|v100^^^/home/ana^/dev/null^out^^1^^1^OK^8G^1700000000^1700000001^1700000002^"
    "1^N/A^0^*:*:*^1^N/A^~"
)
BILL = f"""BilledCost,BillingCurrency,ChargePeriodStart,Tags,ProviderName
1.50,USD,{T0}Z,"{{""burstlane-node"": ""a""}}",AWS
"""


class Printing(SlurmCommands):
    """`^` stands for the separator that squeue is asked to use, and `~` for its end of a row."""

    def __init__(self, text):
        super().__init__(SlurmSettings())
        self._text = text

    def run(self, *words, unless=()):
        layout = next((word for word in words if word.startswith("--Format")), "^")
        ends = layout.rpartition(":")[2]
        separator = ends[: len(ends) // 2]
        return self._text.replace("^", separator).replace("~", ends[len(separator) :] + "\n")


def summary_of(folder, text):
    (folder / "history").write_text(text)
    return summarise(read_history([folder / "history"]))


@pytest.mark.filterwarnings("error")
@fuzz(damaged_text(*TABLES) | damaged_data(*DOCUMENTS).map(json.dumps), examples=40)
def test_histories(tmp_path, text):
    with suppress(InputError):
        json.dumps(summary := summary_of(tmp_path, text), allow_nan=False)
        assert (summary["gpu_hours"] or 0) >= 0


@fuzz(damaged_text(BILL))
def test_bills(tmp_path, text):
    (tmp_path / "bill.csv").write_text(text)
    with suppress(InputError):
        assert all(
            math.isfinite(charge[0]) and charge[1].is_finite()
            for charge in read_bill(tmp_path / "bill.csv")
        )


@fuzz(damaged_text(METRICS.replace(" N", " 7")))
def test_a_figure_in_prometheus_text_is_sound_or_unknown(text):
    reader = readings.EngineReader()
    reader.read(METRICS.replace(" N", " 1"))
    found = reader.read(text)
    shares = [readings.dcgm_utilisation(text), readings.smi_utilisation(text)]
    figures = [*found.values(), *shares]
    assert all(figure is None or 0 <= figure < math.inf for figure in figures)


@fuzz(damaged_text(SCONTROL))
def test_slurms_nodes_and_partitions(text):
    with suppress(BurstlaneError):
        assert len(nodes.list_partitions(Printing(text))) <= 2
    with suppress(BurstlaneError):
        for node in nodes.list_nodes(Printing(text)).values():
            assert node.gpu_kind({}).number == node.gpus


@fuzz(damaged_text(SQUEUE, "7|CANCELLED by 1|0:15|None|9\n8|FAILED|3:0|5|9\n"))
def test_slurms_jobs(text):
    assert all(ending.code >= 0 for ending in jobs.past_endings(Printing(text), ["7"]).values())
    with suppress(BurstlaneError):
        for job in jobs.list_jobs(Printing(text)):
            for name, value in vars(jobs.SlurmJob).items():
                if isinstance(value, property):
                    getattr(job, name)


def stored(store, prefix=""):
    """Return the key of the newest entry in a log of manifests, and that entry."""
    key = store.list(f"{prefix}log")[-1].key
    return key, json.loads(store.get(key))["entry"]


def with_checksum(entry):
    """Give the data a right checksum, so that the damage gets past it as a writer's bug would."""
    return _with_checksum(json.dumps(entry).encode())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    save(folder, 1, {"weights": noise(4000).reshape(2, -1), "more": [1.5, (b"a", {2})]})
    store = FolderStore(folder)
    key, entry = stored(store)
    return store, key, entry, json.loads(store.get(entry["body"]["parts"][0][0]))


@fuzz(st.data())
def test_checkpoint_manifests(checkpoint, data):
    store, key, entry, part = checkpoint
    if in_part := data.draw(st.booleans()):
        part = data.draw(damaged_data(part | {"rng": None}))
    name, encoded = entry["body"]["parts"][0][0], json.dumps(part).encode()
    entry = entry | {"body": entry["body"] | {"parts": [[name, checksum(encoded)]]}}
    (store.root / name).write_bytes(encoded)
    (store.root / key).write_bytes(
        with_checksum(entry if in_part else data.draw(damaged_data(entry)))
    )
    with suppress(BurstlaneError):
        assert len(verify(store, list_checkpoints(store))) <= 1
    with suppress(BurstlaneError):
        restore(store.root)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    store = FolderStore(tmp_path_factory.mktemp("store"))
    first = Member(store, tmp_path_factory.mktemp("first"), 1)
    for text in ("older", "newer"):
        first.save({"checkpoint/model": text})
    key, entry = stored(store, "task/snapshots/0/")
    ManifestLog(store, "task/snapshots/0").claim(2)
    return store, key, entry


@fuzz(st.data())
def test_a_folders_manifest_that_can_not_be_read_gives_way_to_the_one_before(
    snapshot, tmp_path, data
):
    store, key, entry = snapshot
    if in_listing := data.draw(st.booleans()):
        folder = store.root / "task/snapshots/0"
        listing = json.loads(zlib.decompress((folder / entry["body"]["listing"]).read_bytes()))
        packed = zlib.compress(json.dumps(data.draw(damaged_data(listing))).encode())
        (folder / "chunks" / digest_of(packed)).write_bytes(packed)
        entry = entry | {"body": entry["body"] | {"listing": f"chunks/{digest_of(packed)}"}}
    damaged = entry if in_listing else data.draw(damaged_data(entry))
    (store.root / key).write_bytes(with_checksum(damaged))
    shutil.rmtree(tmp_path)
    # If the damage says that the library relied on it, going back is refused.
    with suppress(DamagedError):
        model = Member(store, tmp_path, 2).folder / "model"
        assert not model.is_file() or model.read_text() in ("older", "newer", "")


def test_the_samples_are_good_to_begin_with(tmp_path):
    assert all(summary_of(tmp_path, sample) for sample in (*TABLES, *map(json.dumps, DOCUMENTS)))
    (job,) = jobs.list_jobs(Printing(SQUEUE))
    assert (len(job.nodes), job.each_node.gpus, job.requeued) == (5, 2, True)
    assert nodes.list_nodes(Printing(SCONTROL))["n"].gpus == 8
    (tmp_path / "bill.csv").write_text(BILL)
    assert len([*read_bill(tmp_path / "bill.csv")]) == 1
