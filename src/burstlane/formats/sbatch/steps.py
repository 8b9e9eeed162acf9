"""Reads the body of a batch script for what decides where its steps run.

Whatever the stand-ins in `shell.py` could not do as Slurm does is refused here, at submission. An
option that is hidden in a variable which can't be read here is refused when the step starts.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from burstlane.formats.sbatch.options import NATIVE_WAY, Remark
from burstlane.model.errors import InputError

MAX_STEPS = 200
_OPTIONS_WITHIN_CHARS = 2000

# These options of srun take the next word as their value.
VALUED_OPTIONS = """
    -[ABCDGJLMNSTWcdeimnopqrtwx] --nodes --ntasks --*tasks-per-* --cpus-per-* --gres --gres-flags
    --gpus --gpus-per-* --mem --mem-per-* --*-bind --mpi --output --error --nodelist --exclude
    --job-name --jobid --export --distribution --hint --chdir --partition --account --qos --wait
    --relative --threads-per-core --open-mode --comment --cpu-freq --network
""".split()  # noqa: SIM905
# These, as `option=value`, change neither what runs nor where, within a job that has its nodes.
HARMLESS_OPTIONS = """
    -[AJOQWEklpqsuv]=* --jobid=* --job-name=* --account=* --partition=* --qos=* --comment=*
    --label=* --unbuffered=* --verbose=* --quiet=* --wait=* --no-kill=* --open-mode=* --overlap=*
    --overcommit=* --oversubscribe=* --exclusive=* --exact=* --whole=* --preserve-env=* --mem=*
    --mem-per-*=* --cpus-per-gpu=* --cpu[-_]bind=* --mem-bind=* --accel-bind=* --hint=* --cpu-freq=*
    --threads-per-core=* --gres-flags=* --network=* --propagate=* --mpi=none --export=ALL
    --gpu-bind=closest -m=block* --distribution=block*
""".split()  # noqa: SIM905
_PLACING = ("-w", "--nodelist", "-r", "--relative")
_SIZING = ("-N", "--nodes", "-n", "--ntasks")
_OF_GPUS = ("--gres", "-G", "--gpus", "--gpus-per-node", "--gpus-per-task")
_HONOURED_OPTIONS = [
    *(f"{name}=*" for name in (*_PLACING, *_SIZING, *_OF_GPUS[1:])),
    *"""
    --*tasks-per-node=* -[xcDoeK]=* --exclude=* --cpus-per-task=* --chdir=* --output=* --error=*
    --kill-on-bad-exit=* --gres=none --gres=gpu --gres=gpu:* --gpu-bind=none --gpu-bind=per_task:*
    --export=ALL,*
    """.split(),  # noqa: SIM905
]

# Slurm's variables that a script finds, or finds unset just as it would under Slurm.
_KNOWN_VARIABLES = re.compile(
    r"SLURM_(JOB_?ID|JOB_(NAME|NUM_NODES|NODELIST|GPUS|CPUS_PER_NODE|PARTITION|ACCOUNT|QOS|USER|UID"
    r"|START_TIME)|ARRAY_(JOB_ID|TASK_(ID|COUNT|MIN|MAX|STEP))|NNODES|NODELIST|NODEID|PROCID|LOCALID"
    r"|GTIDS|NTASKS(_PER_(NODE|GPU))?|NPROCS|TASKS_PER_NODE|CPUS_(ON_NODE|PER_(TASK|GPU))|GPUS"
    r"|GPUS_(ON_NODE|PER_(NODE|TASK))|MEM_PER_(NODE|CPU|GPU)|SUBMIT_(DIR|HOST)|CLUSTER_NAME"
    r"|RESTART_COUNT|STEP_(NODELIST|NUM_NODES|NUM_TASKS|GPUS)|LAUNCH_NODE_IPADDR)"
)
# srun takes each of these for an option, which the stand-in does not.
_STEERING_VARIABLES = re.compile(
    r"\b(SLURM_(HOSTFILE|ARBITRARY_NODELIST|JOB_NODELIST|DISTRIBUTION|DIST_PLANESIZE|CLUSTERS"
    r"|GPU_BIND|GRES|GPUS|GPUS_PER_(TASK|NODE)|NTASKS_PER_GPU|TRES_(BIND|PER_TASK)|EXACT|EXCLUSIVE"
    r"|CONSTRAINT|(TASK_)?(PRO|EPI)LOG|WORKING_DIR|REMOTE_CWD|BCAST|CONTAINER|TIMELIMIT|STDINMODE"
    r"|MPI_TYPE(?!=none)|EXPORT_ENV(?!=ALL))|SRUN_(CONTAINER|INPUT|EXPORT_ENV(?!=ALL)))"
    r'=(?!"?\$\{?\1\b)'  # A variable that is given its own value, or a default, steers nothing.
)
# With one of these, a step may run beside others although its own line does not say so.
_STARTS_MANY = re.compile(r"(?m)(^|[\s;])(\)|\}|done) ?&(?![&>])|\bparallel |\bxargs .{0,200}-P")
_LOOP = re.compile(r"(?m)(^|[\s;])done\b")
_AS_A_COMMAND = (
    r"(?:^|[;&|(`{{]|=[\"']|\b(?:if|then|do|else|time|exec|eval)\s)\s*(?:\w+=\S*\s+){{0,9}}"
    r"(?:/[\w/]{{1,100}}/)?({})(?![\w./=-])"
)
_NEEDS_SLURM = re.compile(
    _AS_A_COMMAND.format(r"sbatch|salloc|sbcast|scancel|sattach|scontrol(?! +show\b)")
)
_ASKS_SLURM = re.compile(
    _AS_A_COMMAND.format(r"squeue|sacct|sinfo|sstat|scontrol show(?! +hostname)")
)
_REACHES_NODES = re.compile(_AS_A_COMMAND.format(r"mpirun|mpiexec|horovodrun|pdsh|clush|ssh"))
_SRUN = re.compile(r"(?:(/bin/)|(?<![\w./-]))srun(?=\s|$)")
_ASSIGNMENT = re.compile(r"""\b(\w+)=(?:"([^"]{0,2000})"|'([^']{0,2000})'|\(([^)]{0,2000})\))""")


class _Line(NamedTuple):
    """This is one line of commands, with those that continue it and without its comment."""

    number: int
    text: str


class _Script(NamedTuple):
    """This is what the whole script means for each of its lines."""

    nodes: int
    # These are the variables that it sets to quoted text, and the `SLURM_` ones that it sets.
    values: Mapping[str, str]
    assigned: set[str]
    # Whether it has GPUs, and may start more than one step.
    shares_gpus: bool
    starts_many: bool


def steering_variable(text: str) -> str | None:
    """Return a variable that the text sets, and that the real srun would take for an option."""
    found = _STEERING_VARIABLES.search(text)
    return found[1] if found else None


def check_steps(lines: list[str], nodes: int, filename: str, *, has_gpus: bool) -> list[Remark]:
    """Return remarks on a script's commands. Raise InputError for one that needs a real Slurm."""
    commands = [*_commands(lines)]
    body = "\n".join(line.text for line in commands)
    if len(steps := _SRUN.findall(body)) > MAX_STEPS:
        raise InputError(f"{filename}:1: a script has at most {MAX_STEPS} `srun`s. Use a loop.")
    if nodes > 1 and not steps:
        raise InputError(
            f"{filename}:1: it asks for {nodes} nodes and has no `srun`, so Slurm would run it on "
            f"the first alone. Start its command with `srun`. {NATIVE_WAY}"
        )
    starts_many = bool(_STARTS_MANY.search(body))
    script = _Script(
        nodes,
        {name: "".join(parts) for name, *parts in _ASSIGNMENT.findall(body)},
        set(re.findall(r"\b(SLURM_\w+)=", body)),
        has_gpus and (len(steps) > 1 or starts_many or bool(_LOOP.search(body))),
        starts_many,
    )
    remarks = []
    for line in commands:
        for problem in _problems(line.text, script):
            raise InputError(f"{filename}:{line.number}: {problem} {NATIVE_WAY}")
        if found := _ASKS_SLURM.search(line.text):
            remarks.append(Remark(line.number, f"`{found[1]}` knows nothing of this job."))
    return remarks


def _commands(lines: list[str]) -> Iterator[_Line]:
    parts: list[str] = []
    for number, line in enumerate([*lines, ""], 1):
        parts.append(re.sub(r"(^|\s)#[^\"']*$|^\s*#.*", "", line).removesuffix("\\"))
        if not line.endswith("\\"):
            yield _Line(number - len(parts) + 1, " ".join(" ".join(parts).split()))
            parts = []


def _problems(text: str, script: _Script) -> Iterator[str]:
    """Yield each reason why one line would not do what it does under Slurm."""
    for name, default in re.findall(r"\$\{?(SLURM_\w+)(:?[-=+])?", text):
        if not (default or name in script.assigned or _KNOWN_VARIABLES.fullmatch(name)):
            yield f"${name[:60]} is set only by a real Slurm."
    if re.fullmatch(r"(echo|printf) [^|;&`(]*", text):
        return
    if name := steering_variable(text):
        yield f"{name} is not honoured."
    if found := _NEEDS_SLURM.search(text):
        yield f"`{found[1]}` needs a real Slurm."
    if script.nodes > 1 and (found := _REACHES_NODES.search(text)):
        yield f"`{found[1]}` can't reach the job's other nodes, which only `srun` can."
    for found in _SRUN.finditer(text):
        if found[1]:
            yield "`srun` is called by its path. Write just `srun`."
        rest = text[found.end() :][:_OPTIONS_WITHIN_CHARS]
        is_captured = text[: found.start()].rstrip().endswith(("$(", "`", "<("))
        yield from _step_problems(rest, script, is_captured=is_captured)


def _step_problems(text: str, script: _Script, *, is_captured: bool) -> Iterator[str]:
    """Yield what is wrong with the step whose options and command begin `text`."""
    nodes, words = script.nodes, _words(text, script.values)
    options, command = _split_options(words)
    for name, value in options.items():
        # A value that a variable gives is judged when the step starts.
        patterns = [*_HONOURED_OPTIONS, *HARMLESS_OPTIONS]
        if "$" in value:
            patterns = [f"{pattern.partition('=')[0]}=*" for pattern in patterns]
        if name.startswith("--container"):
            yield f"`srun {name[:40]}` is not honoured. Name the image on an #SBATCH line."
        elif name in ("-w", "--nodelist") and not re.search("[$`{]", value):
            yield f"the job has no node {value[:40]!r}. Take a name from $SLURM_JOB_NODELIST."
        elif not any(fnmatchcase(f"{name}={value}", pattern) for pattern in patterns):
            yield f"`srun {name[:40]}{value and '='}{value[:40]}` is not honoured."
    if ":" in command:
        yield "a heterogeneous step is not honoured."
    ending = next((word for word in command if word in ("&", "|", ";", "&&", "||", ")")), "")
    is_piped = ending == "|" and command[command.index("|") + 1 :][:1] != ["tee"]
    asks_address = command[:1] in (["hostname"], ["hostname`"]) and options.keys() & {
        *_PLACING,
        *_SIZING,
    }
    if nodes > 1 and (is_captured or is_piped) and not asks_address:
        yield "each node sees only its own tasks' output, so a script can't read a step's."
    sizes_matter = nodes > 1 or (script.shares_gpus and "--overlap" not in options)
    wants_share = options.keys() & {"--exclusive", "--exact", *_OF_GPUS, *(_SIZING * sizes_matter)}
    last = next((word for word in command if word in ("&", ";")), "")
    if (last == "&" or script.starts_many) and wants_share and not options.keys() & set(_PLACING):
        yield "steps that run side by side are not given nodes, CPUs or GPUs of their own."


def _words(text: str, values: Mapping[str, str]) -> list[str]:
    """Split a command into words, with the lists of options that the script keeps in variables."""

    def known(found: re.Match[str]) -> str:
        value = values.get(found[1], "").strip()
        return f" {value}" if value.startswith("-") else found[0]

    text = re.sub(r' "?\$\{?(\w+)(?:\[@\])?\}?"?(?= |$)', known, text, count=9)
    text = re.sub(r"\$\(\([^)]*\)\)|\$\([^)]*\)|\$\{[^}]*\}", "$VALUE", text)
    lexer, words = shlex.shlex(text, posix=True, punctuation_chars=True), []
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError):  # A quotation goes on in the next line.
        for word in lexer:
            words.append(word)
    return words


def _split_options(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return srun's options with their values, and the words that follow them."""
    options, rest = {}, words[::-1]
    while rest and rest[-1].startswith("-") and (word := rest.pop()) != "--":
        name, _, value = word.partition("=") if word[:2] == "--" else (word[:2], "", word[2:])
        is_valued = any(fnmatchcase(name, pattern) for pattern in VALUED_OPTIONS)
        if is_valued and word == name and rest:
            value = rest.pop()
        elif value and not is_valued and word[:2] not in ("--", "-K"):
            rest.append(f"-{value}")  # These are several flags in one word, as in -lu.
            value = ""
        options[name] = value
    return options, rest[::-1]
