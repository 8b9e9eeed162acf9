# Read by a job's shell before its script: stop at the first command that fails, even in a pipeline,
# and write its line to the file $burstlane_failure. supervisor/preparation/strict_shell.py adds the calls.
set -e

# Passes on the status of an `a && b` list, of which `set -e` alone would overlook a failed `a`.
burstlane_checked() { return $?; }

# Goes after `ASSIGNMENT ||`, and passes its failure on unless the script has opted out.
burstlane_if_strict() {
    set -- "$?"
    case $-${burstlane_resume:+e} in *e*) return "$1" ;; esac
}

if [ -z "${BASH_VERSION-}" ]; then
    burstlane_unless_sigpipe() { return $?; }
    burstlane_end() { return $?; }
    burstlane_reader() { "$@"; }
    burstlane_started() { :; }
    burstlane_wait() { wait; }
    if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi
    return
fi

set -E -o pipefail
shopt -s inherit_errexit 2>/dev/null || true
# The last command of a pipeline that SIGPIPE ended, and how many commands have begun since.
burstlane_spared= burstlane_since=2 burstlane_resume=

# The script's own trap for ERR, and its background jobs as `SUBSHELL:PID`.
burstlane_has_handler= burstlane_jobs=
# The status of a reader that left while its writer was still writing.
burstlane_cut_off=199

burstlane_is_strict() { [[ $- == *e* || -n $burstlane_resume ]]; }
burstlane_is_broken_pipe() { [[ $1 == 141 || $1 == "$burstlane_cut_off" ]]; }

# Goes before a reader that leaves early, such as `head`. Python and others report a broken pipe as
# an error of their own, which looks like a crash. So a writer that has little more to say is heard
# out, and has its true status. One that goes on and on is cut off, and then its status is ignored.
burstlane_reader() {
    local status=0 more=0 rest
    "$@" || status=$?
    if [[ $status == 0 && -o pipefail ]] && burstlane_is_strict; then
        LC_ALL=C read -r -t 2 -N 1000000 rest 2>/dev/null || more=$?
        if ((more == 0)) || { ((more > 128)) && read -r -t 1 -N 1 rest; }; then
            status=$burstlane_cut_off
        fi
    fi
    exit "$status"
}

# Given a pipeline's statuses, returns the last that is a failure. A command that dies of SIGPIPE
# (141) has not failed if the commands after it had read all that they wanted.
burstlane_status_of() {
    local failure=0
    if [[ $# == 1 || ${!#} == 141 ]]; then failure=${!#}; fi
    while (($#)); do
        if [[ $1 != 0 && ${2-} != "$burstlane_cut_off" ]] && ! burstlane_is_broken_pipe "$1"; then
            failure=$1
        fi
        shift
    done
    return "$failure"
}

# Goes after `PIPELINE ||` in a condition, where no trap runs.
burstlane_unless_sigpipe() {
    set -- "$?" "${PIPESTATUS[@]}"
    if ! burstlane_is_broken_pipe "$1"; then return "$1"; fi
    shift
    burstlane_status_of "$@"
}

# Goes after `&`.
burstlane_started() { burstlane_jobs+=" $BASH_SUBSHELL:$!"; }

# Stands for a `wait` with no arguments, which would overlook the failure of what it waits for.
burstlane_wait() {
    local job status failure=0 IFS=' '
    for job in $burstlane_jobs; do
        if [[ $job != "$BASH_SUBSHELL":* ]]; then continue; fi
        wait "${job#*:}" && status=0 || status=$?
        # If it still runs, then a trap has ended the wait.
        if ((status > 128)) && kill -0 "${job#*:}" 2>/dev/null; then return "$status"; fi
        if ((failure == 0)) && ! burstlane_is_broken_pipe "$status"; then failure=$status; fi
    done
    burstlane_jobs=
    if burstlane_is_strict; then return "$failure"; fi
}

# The script's own status is that of its last command, which may have been spared.
burstlane_end() {
    set -- "$?"
    if burstlane_is_broken_pipe "$1" && [ "$burstlane_since" -le 1 ]; then exit 0; fi
    exit "$1"
}

# Arguments: the status, the command, and the pipeline's statuses.
burstlane_on_error() {
    local status=$1 command=$2 failure=0
    shift 2
    if ! burstlane_is_strict; then return "$status"; fi
    burstlane_status_of "$@" || failure=$?
    # A function that ends in a spared pipeline returns its status, and comes here again.
    if burstlane_is_broken_pipe "$status" && [[ $failure == 0 || $command == "$burstlane_spared" ]]
    then
        # The only way to go on from here is to have `set -e` off until the next command.
        burstlane_spared=$command burstlane_since=0 burstlane_resume=yes
        set +e
        if ((BASH_SUBSHELL)); then builtin trap burstlane_end EXIT; fi
        return 0
    fi
    burstlane_since=2
    if ((BASH_SUBSHELL == 0)); then
        echo "${BASH_LINENO[${#BASH_LINENO[@]} - 1]}" >|"$burstlane_failure" || true
    fi
    if burstlane_is_broken_pipe "$status"; then status=$failure; fi
    if [[ -n $burstlane_has_handler && $- == *e* ]]; then return "$status"; fi
    exit "$status"
}

# The script's own handler, if it has one, runs after ours for whatever is a failure.
burstlane_trap_errors() {
    burstlane_has_handler=${1:+yes}
    local ours='{ burstlane_on_error "$?" "$BASH_COMMAND" "${PIPESTATUS[@]}"; } 2>/dev/null'
    builtin trap "$ours || { ${1:-:}"$'\n}' ERR
}

# Runs before each command of the script, but does nothing for those of these functions.
burstlane_before_command() {
    if [[ ${FUNCNAME[1]-} == burstlane_* ]]; then return 0; fi
    if [[ $BASH_COMMAND != "$burstlane_spared" ]]; then
        if [[ -n $burstlane_resume ]]; then set -e; fi
        burstlane_spared= burstlane_since=$((burstlane_since + 1)) burstlane_resume=
    fi
    # `set +e` opts out of all of this, unless the script sets `pipefail` for itself.
    if [[ -n $burstlane_manages_pipefail ]]; then
        if burstlane_is_strict; then set -o pipefail; else set +o pipefail; fi
    fi
}

burstlane_trap_errors ""
set -T
trap '{ burstlane_before_command "$_"; } 2>/dev/null' DEBUG

# A script that handles SIGTERM is about to save, and must get past the commands that the stop ends.
# An attempt that was stopped never counts as finished, so no failure is hidden.
trap() {
    builtin trap "$@" || return
    if [[ ${1-} == -- ]]; then shift; fi
    if [[ $# -gt 1 && -n $1 && $1 != -* && " ${*:2} " =~ \ (SIGTERM|TERM|term|15)\  ]]; then
        builtin trap "set +e; $1" TERM
    fi
    if [[ $# -gt 1 && $1 != -?* && " ${*:2} " == *" ERR "* ]]; then
        burstlane_trap_errors "${1#-}"
    fi
}
