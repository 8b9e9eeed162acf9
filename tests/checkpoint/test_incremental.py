"""A save writes only the chunks that have changed, and builds on none that is damaged."""

from pathlib import Path

import numpy as np

from burstlane.checkpoint import Checkpointer
from burstlane.checkpoint.format.layout import CHUNK_BYTES, PACK_BYTES, Chunk
from burstlane.checkpoint.format.packs import plan_packs
from tests.support.checkpoints import (
    MB,
    flip_a_bit,
    newest_only,
    noise,
    restore,
    save,
    summaries,
    unused_files,
)


def test_frozen_arrays_are_written_once_and_outlive_their_first_checkpoint(tmp_path):
    state = {}
    for layer in range(8):
        state |= {f"frozen{layer}": noise(MB, layer), f"adapter{layer}": noise(MB // 64, 9 + layer)}
    written = []
    with Checkpointer(tmp_path, keep=1) as checkpoints:
        for step in range(4):
            for layer in range(8):
                state[f"adapter{layer}"] += 1
            checkpoints.save(step, state)
            checkpoints.wait()
            written.append(checkpoints.last_saved.written_bytes)
    assert written[0] > 8 * MB
    assert max(written[1:]) < MB / 4
    assert not unused_files(tmp_path)
    np.testing.assert_equal(restore(tmp_path).state, state)


def test_one_changed_byte_costs_one_chunk_also_after_a_restart(tmp_path):
    weights = noise(4 * CHUNK_BYTES)
    save(tmp_path, 1, weights)
    with Checkpointer(tmp_path) as checkpoints:
        weights = checkpoints.restore().state
        weights[CHUNK_BYTES] += 1
        checkpoints.save(2, weights)
    assert CHUNK_BYTES < checkpoints.last_saved.written_bytes < CHUNK_BYTES + MB
    assert save(tmp_path, 3, weights).written_bytes < MB
    np.testing.assert_equal(restore(tmp_path).state, weights)


def test_a_new_writer_does_not_build_on_a_damaged_chunk(tmp_path):
    save(tmp_path, 1, noise(MB))
    flip_a_bit(newest_only(tmp_path, ".pack"))
    save(tmp_path, 2, noise(MB))
    assert restore(tmp_path).step == 2


def test_a_pack_that_vanishes_is_written_again(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, noise(MB))
        checkpoints.wait()
        newest_only(tmp_path, ".pack").unlink()
        checkpoints.save(2, noise(MB))
    assert restore(tmp_path).step == 2


def test_a_small_frozen_array_does_not_pin_a_large_dead_pack(tmp_path):
    with Checkpointer(tmp_path, keep=1) as checkpoints:
        for step in range(4):
            checkpoints.save(step, {"frozen": noise(MB // 4), "hot": noise(2 * MB, 1 + step)})
    (summary,) = summaries(tmp_path)
    assert sum(Path(tmp_path, key).stat().st_size for key in summary.objects) < 2.5 * MB
    assert summary.written_bytes < 2.1 * MB


def test_ranks_split_what_they_all_hold_and_packs_stay_bounded():
    common = {f"common{n}": CHUNK_BYTES for n in range(10)}
    held = [common | {"own0": CHUNK_BYTES, "own1": CHUNK_BYTES}, common | {"old": 5, "lost": 5}]
    stored = [Chunk("old", "kept", 0, 5), Chunk("lost", "going", 0, 5)]
    plan = plan_packs(held, stored, {"kept": 5}, lambda rank, pack: f"{rank}-{pack}")
    by_rank = [[c.checksum for pack in packs.values() for c in pack] for packs in plan.writes]
    assert sorted(by_rank[0] + by_rank[1]) == sorted([*common, "own0", "own1", "lost"])
    assert [len(written) for written in by_rank] == [6, 7]
    assert plan.chunks["old"].pack == "kept"
    assert max(plan.packs.values()) == PACK_BYTES
