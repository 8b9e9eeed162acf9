"""Works out what a column means, going by its name."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from burstlane.formats.tabular.tables import squash

SECONDS_IN = {
    word: seconds
    for words, seconds in {
        "ns nanos nanoseconds": 1e-9,
        "us \N{GREEK SMALL LETTER MU}s micros microseconds": 1e-6,
        "ms msec millis milliseconds": 1e-3,
        "s sec secs second seconds raw": 1.0,  # `raw` is from sacct's ElapsedRaw.
        "m min mins minute minutes": 60.0,
        "h hr hrs hour hours": 3600.0,
        "d day days": 86400.0,
    }.items()
    for word in words.split()
}

_JOB = "(?:job|task|run|pod)?"
_WHEN = "(?:date|time|stamp|ts|at|on|utc|gmt|local|epoch|unix|offset)*"
_GPU = "(?:gpu|accelerator)s?"
_COUNT = "(?:n|no|nr|nb|num|number|count|qty|quantity)?(?:of)?"


def _gpus(words: str) -> str:
    """Return a pattern for the name of a number of GPUs, with one of `words` on either side."""
    return f"{_COUNT}(?:{words}){_COUNT}{_GPU}{_COUNT}|{_COUNT}{_GPU}{_COUNT}(?:{words}){_COUNT}"


# Each meaning's names, without case or punctuation. An earlier pattern beats a later one.
_NAMES = {
    "id": ["jobidraw", "(?:job|task|run|workload)(?:id|number|no|uuid)", "id|job"],
    "submit": [
        f"(?:time|date)?{_JOB}(?:submit(?:ted)?|submission|arriv(?:al|ed?)){_WHEN}",
        f"(?:time|date)?{_JOB}(?:(?:en)?queued|enqueue|created?|creation){_WHEN}|queuedate|qtime",
    ],
    "start": [f"(?:time|date)?{_JOB}(?:start(?:ed)?|beg[ia]n|launch(?:ed)?){_WHEN}", "from"],
    "end": [
        f"(?:time|date)?{_JOB}(?:end(?:ed)?|finish(?:ed)?|complet(?:ed|ion)|stop(?:ped)?){_WHEN}",
        "to|until",
    ],
    "time": [
        "(?:sample|request|event)?(?:date|time|stamp|ts)+(?:utc|gmt|local|epoch|unix)?",
        "t|offset|epoch|unixtime|unixtimestamp|when|second|minute|hour|day|ds",
    ],
    "duration": [
        f"{_JOB}(?:duration|elapsed(?:time)?|(?:run|running|exec|execution)time)",
        "(?:actual|total)(?:duration|runtime)|walltimeused|usedwalltime|resourcesusedwalltime",
        "wall(?:clock)?(?:time)?|length|seconds|minutes|hours",
    ],
    "time_limit": [
        f"{_JOB}(?:time|wall(?:time|clock)|runtime)limit",
        "req(?:uested)?(?:wall|run)time|walltimereq(?:uested)?|resourcelistwalltime|maxruntime",
    ],
    "wait": ["(?:wait(?:ing)?|queue(?:ing)?)(?:time|delay|duration)|wait|queuewait"],
    "gpus": [
        _gpus("alloc|allocated|running|assigned|reserved"),
        _gpus("used|inuse|busy|active|demand|needed") + "|demand",
        f"(?!gpu$){_COUNT}{_GPU}{_COUNT}(?:perjob)?|grespergpu",
        _gpus("req|requests?|requested|required"),
        "gpu|allocated|running",
    ],
    "gpus_per_node": [f"{_COUNT}{_GPU}per(?:node|worker|pod|host|instance)"],
    "gpu_time": ["gputime"],
    "tres": ["alloctres|tresalloc", "tres|gres|allocgres|gresused"],
    "requested_tres": ["reqtres|tresreq"],
    "tres_per_node": ["reqgres|trespernode"],
    "nodes": ["allocnodes", f"(?!node$){_COUNT}(?:nodes?|workers|hosts){_COUNT}", "reqnodes"],
    "processors": [
        "alloc(?:ated)?(?:cpus|processors)",
        f"{_COUNT}(?:cpus?|cores|procs|processors){_COUNT}",
    ],
    "state": ["(?:job)?(?:state|status)|phase"],
    "team": [
        "team(?:name|id)?",
        "account(?:name|id)?",
        "project(?:name|id)?|vc(?:name|id)?|virtualcluster|tenant|department|dept",
        "exportednamespace",
        "namespace|group|lab|org|organi[sz]ation|costcent(?:er|re)",
    ],
    "cluster": ["cluster(?:name|id)?"],
    "user": ["user(?:name|id)?|owner"],
    "partition": ["partition|queue(?:name)?|pool"],
    "workload_type": ["(?:workload|job|task)(?:type|kind|class|category)", "type|workload"],
    "gpu_model": [f"{_GPU}(?:model|type|name|product|spec)|modelname"],
    "name": ["(?:job)?name"],
    "utilisation": [
        "(?:avg|mean|average)?gpus?(?:util|utili[sz]ation|usage|load)(?:avg|mean)?",
        "utili[sz]ationgpu|dcgmfidevgpuutil|gputl",
        "util|utili[sz]ation|sm|smutil|gract|dcgmfiprofgrengineactive",
        "smact|dcgmfiprofsmactive",
    ],
    "device": [
        "(?:gpu)?uuid",
        "(?:pci|gpu)?busid|(?:gpu)?serial",
        "(?:gpu|device)(?:id|index|idx)|index|idx|entity|device",
    ],
    "host": ["host(?:name)?|node(?:name)?|instance|server|machine"],
    "capacity": [_gpus("total|capacity|installed|owned") + "|capacity"],
    "pending": [_gpus("pending|queued|waiting") + "|pending|waiting"],
    "requests": [f"{_COUNT}(?:requests|queries|hits){_COUNT}|requestcount"],
    "request_rate": ["(?:requests?|reqs?|queries)per|[rq]p|(?:request)?rate"],
    "input_tokens": [
        f"{_COUNT}(?:input|prompt|context|request|prefill)(?:tokens?|length|len){_COUNT}",
        "tokensin|usageprompttokens|usageinputtokens",
    ],
    "output_tokens": [
        f"{_COUNT}(?:output|completion|generated|response|decode)(?:tokens?|length|len){_COUNT}",
        "tokensout|usagecompletiontokens|usageoutputtokens",
    ],
    "request": ["req(?:uest)?id|endpoint|ur[il]|route|method|statuscode|latency|responsetime"],
}
ROLES = tuple(_NAMES)
_PATTERNS = {role: [re.compile(name) for name in names] for role, names in _NAMES.items()}
_TIMED = ("submit", "start", "end", "time", "duration", "wait", "gpu_time", "request")
_UNIT_ENDINGS = {
    **dict.fromkeys((*_TIMED, "time_limit", "request_rate"), tuple(SECONDS_IN)),
    "utilisation": ("pct", "percent", "percentage", "perc", "ratio", "fraction"),
}
_BRACKETS = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]")


class Meaning(NamedTuple):
    """The role that a column's name gives it, such as `submit` or `gpus`."""

    role: str
    rank: int  # Among a table's columns, the lowest rank wins.
    unit: str  # It is empty unless the name gives one.


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | None:
    """Return what a column of this name means, or None if the name is not known."""
    if len(name) > 80:
        return None
    name = unicodedata.normalize("NFKC", name)
    unit = unit_in(name)
    key = squash(_BRACKETS.sub("", name).replace("/", "per"))
    if unit == "%" and key in ("gpu", "gpus"):
        return Meaning("utilisation", 2, unit)
    if role := _role_of(key, ROLES):
        return Meaning(*role, unit or (key if key in SECONDS_IN else ""))
    for candidate, endings in _UNIT_ENDINGS.items():
        for ending in endings:
            if not key.endswith(ending):
                continue
            stem = key.removesuffix(ending)
            if candidate == "gpu_time" and stem == "gpu":
                return Meaning(candidate, 0, ending)
            if role := _role_of(stem, (candidate,)) or _role_of(
                stem.removesuffix("in"), (candidate,)
            ):
                return Meaning(*role, ending)
    return None


def is_known(name: str) -> bool:
    return name[:1] not in "0123456789" and meaning_of(name) is not None


def unit_in(name: str) -> str:
    """Return the unit in a name's brackets, as in `Duration (h)`. A per cent sign needs none."""
    if "%" in name:
        return "%"
    bracketed = _BRACKETS.findall(name)
    return re.sub(r"^in ", "", bracketed[-1].strip()) if bracketed else ""


def _role_of(key: str, roles: tuple[str, ...]) -> tuple[str, int] | None:
    for role in roles:
        for rank, pattern in enumerate(_PATTERNS[role]):
            if pattern.fullmatch(key):
                return role, rank
    return None
