"""This module reads what a pod has written since a cursor, which is its last line's time stamp."""

import re
from datetime import datetime, timedelta

from burstlane.engines.kubernetes.api import KubernetesApi, path_of
from burstlane.engines.kubernetes.objects import Pod
from burstlane.engines.output import Output

_MAX_BYTES = 4 * 2**20
_TIMEOUT_S = 5
_STAMP = re.compile(rb"(\d{4}-[\d-]+T[\d:]+)(?:\.(\d+))?(Z|[+-][\d:]+) ")
_SKIPPED = b"burstlane: it wrote too fast, and the rest of that second is left out\n"


def read_output(api: KubernetesApi, pod: Pod, cursor: str) -> Output:
    """Return the main container's whole lines after the cursor. An empty cursor is the start."""
    query = {"container": pod.container, "timestamps": "true", "limitBytes": str(_MAX_BYTES)}
    # The API takes whole seconds, so some lines come twice.
    query |= {"sinceTime": cursor.partition(" ")[0]} if cursor else {}
    text = api.read_text(f"{path_of('pods', pod.namespace, pod.name)}/log", query, _TIMEOUT_S)
    return new_lines(text, cursor, cut=len(text) >= _MAX_BYTES, ended=not pod.live)


def new_lines(text: bytes, cursor: str, *, cut: bool, ended: bool) -> Output:
    """Return the lines of a stamped log that follow the cursor. It is `cut` if more follows."""
    *lines, rest = text.split(b"\n")
    lines += [rest] if rest and ended and not cut else []
    after = latest = _moment(cursor) if cursor else None
    fresh = []
    for line in lines:
        if found := _STAMP.match(line):
            second = datetime.fromisoformat((found[1] + found[3]).decode())
            moment = second, int((found[2] or b"").ljust(9, b"0"))
            if after is None or moment > after:
                fresh.append(line[found.end() :] + b"\n")
                latest = max(moment, latest or moment)
    if cut and not fresh and after:
        fresh, latest = [_SKIPPED], (after[0] + timedelta(seconds=1), 0)
    cursor = f"{latest[0].isoformat()} {latest[1]}" if latest else ""
    return Output(b"".join(fresh), cursor, more=cut and bool(fresh))


def _moment(cursor: str) -> tuple[datetime, int]:
    second, _, nanoseconds = cursor.partition(" ")
    return datetime.fromisoformat(second), int(nanoseconds)
