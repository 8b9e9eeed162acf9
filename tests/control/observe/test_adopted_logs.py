"""Adopted jobs' output reaches the store once, whatever happens to the server or the cluster."""

from burstlane.control.observe.adopted_logs import AdoptedLogs, LoggedRun
from burstlane.engines.engine import Run
from burstlane.engines.output import Output
from burstlane.model.errors import BurstlaneError
from burstlane.storage.locations import open_store
from burstlane.storage.logs import log_sizes, read_log

ENDED = [LoggedRun(Run("job.0.1", "vision", 2, adopted="ns/job/uid"), "job.0.1", ended=True)]


class Pods:
    """This engine hands out one line at a time."""

    def __init__(self, **lines):
        self.lines = lines

    def output_sources(self, run):
        return list(self.lines)

    def read_output(self, run, source, cursor):
        if self.lines[source] is None:
            raise BurstlaneError("its kubelet does not answer")
        rest = self.lines[source][int(cursor or 0) :]
        return Output(b"".join(rest[:1]), str(int(cursor or 0) + 1), len(rest) > 1)


def test_a_new_server_goes_on_where_the_last_stopped_and_one_pod_holds_up_no_other(tmp_path):
    store = open_store(str(tmp_path))
    AdoptedLogs().copy(Pods(away=None, first=[b"a\n", b"b\n"]), store, ENDED)
    later = Pods(second=[b"x\n"], first=[b"a\n", b"b\n", b"c\n"], away=[b"back\n"])
    AdoptedLogs().copy(later, store, ENDED)
    logs = {name: read_log(store, f"logs/job/{name}", 0) for name in log_sizes(store, "logs/job")}
    assert logs == {"0.1.0": b"back\n", "0.1.1": b"a\nb\nc\n", "0.1.2": b"x\n"}
