"""Reads the `#SBATCH` lines of a script as sbatch does."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from burstlane.model.errors import InputError, near_miss

_SHORT = dict(
    re.findall(
        r"(\w):(\S+)",
        """a:array A:account b:begin B:extra-node-info c:cpus-per-task C:constraint d:dependency
        D:chdir e:error F:nodefile G:gpus H:hold i:input J:job-name k:no-kill L:licenses
        m:distribution M:clusters n:ntasks N:nodes o:output O:overcommit p:partition q:qos Q:quiet
        s:oversubscribe S:core-spec t:time v:verbose w:nodelist W:wait x:exclude""",
    )
)
# These take no value, or only one that follows an `=`.
_FLAGS = frozenset(
    """contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit
    oversubscribe parsable propagate quiet reboot requeue spread-job stepmgr test-only
    use-min-nodes verbose wait oom-kill-step""".split()  # noqa: SIM905
)
_VALUED = (set(_SHORT.values()) - _FLAGS) | frozenset(
    """acctg-freq batch bb bbf cluster-constraint comment container container-id container-image
    container-mounts container-workdir cores-per-socket cpu-freq cpus-per-gpu deadline delay-boot
    export export-file extra gid gpu-bind gpu-freq gpus-per-node gpus-per-socket gpus-per-task
    gres gres-flags hint kill-on-invalid-dep mail-type mail-user mcs-label mem mem-bind
    mem-per-cpu mem-per-gpu mincpus network ntasks-per-core ntasks-per-gpu ntasks-per-node
    ntasks-per-socket open-mode power prefer priority profile reservation segment signal
    sockets-per-node switches thread-spec threads-per-core time-min tmp tres-bind tres-per-task
    uid wait-all-nodes wckey wrap""".split()  # noqa: SIM905
)
_ALIASES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters"}
_KNOWN = _FLAGS | _VALUED

_SUFFIXES = (".sbatch", ".slurm", ".sh")
NATIVE_WAY = "To run the script as it is, submit it with sbatch, whose jobs can burst too."
DIRECTIVE = re.compile(r"#SBATCH(?=\s|$)")
# Quotations and `image=registry#name` are passed over; any other `#` begins a comment.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*'|\\.|image[= ]\S+)|#.*""")
_LOOKS_LIKE_ONE = re.compile(r"\s*#SBATCH\s*-", re.IGNORECASE)
_OTHER_SCHEDULERS = re.compile(r"(#PBS|#BSUB)\s+-")
_OVERRULING = re.compile(
    r"SLURM_CLUSTERS|SBATCH_(ACCOUNT|ARRAY_INX|CLUSTERS|CONSTRAINT|CONTAINER|CPUS_PER_GPU"
    r"|DISTRIBUTION|EXCLUSIVE|GPU_BIND|GPUS|GPUS_PER_(NODE|TASK)|GRES|MEM_PER_(CPU|GPU|NODE)"
    r"|NO_REQUEUE|PARTITION|RESERVATION|TIMELIMIT|TRES_BIND|TRES_PER_TASK)"
)


class SbatchOption(NamedTuple):
    """One option under its full name, with the line that it is on."""

    name: str
    value: str
    line: int


class Remark(NamedTuple):
    """A warning about one line of a script."""

    line: int
    text: str


def is_batch_script(text: str, filename: str) -> bool:
    """Return whether a submitted file is a batch script, and not a workload file."""
    if filename.lower().endswith((".yaml", ".yml", ".json")):
        return False
    marked = text.startswith("#!") or any(map(DIRECTIVE.match, text.splitlines()))
    return marked or filename.lower().endswith(_SUFFIXES)


def read_options(lines: list[str], filename: str) -> tuple[dict[str, SbatchOption], list[Remark]]:
    """Return the options by name, and remarks on the lines that sbatch would also ignore.

    If an option is given twice, the last one wins.
    """
    options: dict[str, SbatchOption] = {}
    remarks, in_header = [], True
    for number, line in enumerate(lines, 1):
        if in_header and DIRECTIVE.match(line):
            try:
                options |= {option.name: option for option in _options(line[7:], number)}
            except InputError as error:
                raise InputError(f"{filename}:{number}: {error}") from None
        elif _LOOKS_LIKE_ONE.match(line):
            fix = "Begin it with `#SBATCH `." if in_header else "Move it above the first command."
            remarks.append(Remark(number, f"this line is ignored, as sbatch ignores it. {fix}"))
        elif line.strip() and not line.lstrip().startswith("#"):
            in_header = False
    for number, line in enumerate(() if "ignore-pbs" in options else lines, 1):
        if found := _OTHER_SCHEDULERS.match(line):
            raise InputError(
                f"{filename}:{number}: sbatch obeys {found[1]} lines, which are not honoured. "
                f"Use #SBATCH lines, and add `#SBATCH --ignore-pbs`. {NATIVE_WAY}"
            )
    return options, remarks


def options_on_command_line(command: str) -> Iterator[str]:
    """Yield the names of the options in an `sbatch` command, up to its script or its `--wrap`."""
    with suppress(InputError):
        for option in _options(command.partition(" --wrap")[0].partition(" ")[2], 1):
            yield option.name


def check_environment(environment: Mapping[str, str]) -> None:
    """Refuse the submitter's variables with which sbatch would overrule a script's options."""
    for name in sorted(filter(_OVERRULING.fullmatch, environment)):
        if environment[name]:
            raise InputError(
                f"${name} is not honoured, though sbatch would obey it. Put its value on an "
                f"#SBATCH line, and run `unset {name}`. {NATIVE_WAY}"
            )


def _options(text: str, line: int) -> Iterator[SbatchOption]:
    """Yield the options on one `#SBATCH` line."""
    lexer = shlex.shlex(_COMMENT.sub(r"\1", text), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)[::-1]
    except ValueError:
        raise InputError("a quotation is not closed. Close it.") from None
    while words:
        word = words.pop()
        if word.lower() in ("hetjob", "packjob"):
            raise InputError("a heterogeneous job can't be a workload. Submit it with sbatch.")
        if word.startswith("--"):
            written, equals, value = word[2:].partition("=")
            name, given = _full_name(written), bool(equals)
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name, value, given = _SHORT[word[1]], word[2:].removeprefix("="), len(word) > 2
        else:
            raise InputError(f"{word[:60]!r} is not an option. Write one like --nodes=2.")
        if not given and name not in _FLAGS and words and not words[-1].startswith("--"):
            value = words.pop()
        if not value and name in _VALUED:
            raise InputError(f"--{name} has no value. Give one, with no space after the `=`.")
        yield SbatchOption(name, value, line)


def _full_name(written: str) -> str:
    """Expand an abbreviated option, as sbatch does. An unknown one may be a plug-in's."""
    name = _ALIASES.get(written, written)
    fitting = [known for known in _KNOWN if known.startswith(name)]
    if name in _KNOWN or not fitting:
        return name[:60]
    if len(fitting) > 1:
        raise InputError(f"--{written} could be several options. {near_miss(written, fitting)}")
    return fitting[0]


def is_known(name: str) -> bool:
    return name in _KNOWN


def suggestion(name: str) -> str:
    """Return "Did you mean...?" for a misspelt option, or an empty string."""
    hint = near_miss(name, _KNOWN)
    return hint if hint.startswith("Did") else ""
