"""The manifest log keeps its order, and shuts out superseded attempts."""

import threading

import pytest

from burstlane.model.errors import InputError
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.manifests import ManifestLog, SupersededError


class Paused(FolderStore):
    """Runs `meanwhile` just before its next write to the log, as if the writer had stalled."""

    meanwhile = None

    def create(self, key, data):
        if self.meanwhile and "log/" in key:
            meanwhile, self.meanwhile = self.meanwhile, None
            meanwhile()
        return super().create(key, data)


@pytest.fixture
def new_log(tmp_path):
    return lambda: ManifestLog(FolderStore(tmp_path), "run")


def steps(log):
    return [manifest.body["step"] for manifest in log.history()]


def test_history_is_newest_first_and_prunes_from_the_old_end(new_log):
    log = new_log()
    assert log.history() == []
    numbers = [log.commit(1, {"step": step}) for step in (90, 99, 100)]
    assert [manifest.sequence for manifest in log.history()] == numbers[::-1]
    log.prune(2)
    assert steps(new_log()) == [100, 99]
    with pytest.raises(InputError, match="at least 1"):
        log.prune(0)


def test_a_claim_fences_off_lower_attempts(new_log):
    old, new = new_log(), new_log()
    old.commit(1, {"step": 1})
    new.claim(2)
    with pytest.raises(SupersededError, match="Attempt 2 has taken over"):
        old.commit(1, {"step": 2})
    with pytest.raises(SupersededError):
        new_log().claim(1)
    assert steps(new) == [1]


def test_claiming_again_writes_nothing(new_log, tmp_path):
    new_log().claim(3)
    before = FolderStore(tmp_path).list()
    new_log().claim(3)
    assert FolderStore(tmp_path).list() == before
    assert new_log().claim_next() == 4


def test_a_writer_paused_past_its_check_cannot_land_even_after_pruning(new_log, tmp_path):
    store = Paused(tmp_path)
    old, new = ManifestLog(store, "run"), new_log()
    old.commit(1, {"step": 1})

    def take_over():
        for step in (10, 11, 12):
            new.commit(2, {"step": step})
            new.prune(1)

    store.meanwhile = take_over
    with pytest.raises(SupersededError):
        old.commit(1, {"step": 2})
    assert steps(new) == [12]


def test_a_paused_claim_lets_the_old_attempt_commit_nothing_new(new_log, tmp_path):
    store = Paused(tmp_path)
    old = new_log()
    old.commit(1, {"step": 1})

    def carry_on():
        with pytest.raises(SupersededError):
            old.commit(1, {"step": 2})

    store.meanwhile = carry_on
    ManifestLog(store, "run").claim(2)
    assert steps(old) == [1]


def test_a_write_whose_reply_was_lost_is_committed_once(tmp_path):
    class Resending(FolderStore):
        def create(self, key, data):
            super().create(key, data)
            return super().create(key, data)

    log = ManifestLog(Resending(tmp_path), "")
    log.commit(1, {"step": 1})
    assert steps(log) == [1]


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-9], lambda d: d.replace(b'"step":2', b'"step":3')]
)
def test_a_damaged_manifest_is_skipped_and_the_fence_holds(new_log, tmp_path, damage):
    log = new_log()
    log.commit(2, {"step": 1})
    sequence = log.commit(2, {"step": 2})
    path = tmp_path / f"run/log/{sequence:012d}.json"
    path.write_bytes(damage(path.read_bytes()))
    assert steps(log) == [1]
    assert log.survey()[1] == [sequence]
    with pytest.raises(SupersededError):
        new_log().commit(1, {"step": 9})
    log.commit(2, {"step": 4})
    assert steps(log) == [4, 1]


def test_racing_attempts_never_commit_below_a_finished_claim(new_log):
    commits = []

    def run():
        log = new_log()
        try:
            attempt = log.claim_next()
            for step in range(8):
                commits.append((log.commit(attempt, {"step": step}), attempt))
                log.prune(1)
        except SupersededError:
            pass

    threads = [threading.Thread(target=run) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    attempts = [attempt for _, attempt in sorted(commits)]
    assert attempts == sorted(attempts)
    assert len(dict(commits)) == len(commits)
    assert attempts.count(6) == 8
