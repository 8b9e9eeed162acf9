# Read by a job's shell before its script: stop at the first command that fails, even in a pipeline,
# and write its line to the file $burstlane_failure. supervisor/strict_shell.py adds the calls.
set -e

# Passes on the status of an `a && b` list, of which `set -e` alone would overlook a failed `a`.
burstlane_checked() { return $?; }

if [ -z "${BASH_VERSION-}" ]; then
    burstlane_unless_sigpipe() { return $?; }
    burstlane_end() { return $?; }
    if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi
    return
fi

set -E -o pipefail
shopt -s inherit_errexit 2>/dev/null || true
# The last command of a pipeline that SIGPIPE ended, and how many commands have begun since.
burstlane_spared= burstlane_since=2 burstlane_resume=

# Given a pipeline's statuses, returns the last that is a failure. A command that dies of SIGPIPE
# (141) has not failed if the commands after it had read all that they wanted.
burstlane_status_of() {
    local status failure=0 last=${!#}
    for status; do
        if [ "$status" != 0 ] && [ "$status" != 141 ]; then failure=$status; fi
    done
    if [ "$failure" = 0 ]; then failure=$last; fi
    return "$failure"
}

# Goes after `PIPELINE ||` in a condition, where no trap runs.
burstlane_unless_sigpipe() {
    set -- "$?" "${PIPESTATUS[@]}"
    if [ "$1" != 141 ]; then return "$1"; fi
    shift
    burstlane_status_of "$@"
}

# The script's own status is that of its last command, which may have been spared.
burstlane_end() {
    set -- "$?"
    if [ "$1" = 141 ] && [ "$burstlane_since" -le 1 ]; then exit 0; fi
    exit "$1"
}

# Arguments: the status, the command, and the pipeline's statuses.
burstlane_on_error() {
    local status=$1 command=$2 failure=0
    shift 2
    if [[ $- != *e* && -z $burstlane_resume ]]; then return 0; fi
    burstlane_status_of "$@" || failure=$?
    # A function that ends in a spared pipeline returns its status, and comes here again.
    if [[ $status == 141 && ($failure == 0 || $command == "$burstlane_spared") ]]; then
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
    if [[ $status == 141 && $failure != 0 ]]; then status=$failure; fi
    exit "$status"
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
        if [[ $- == *e* || -n $burstlane_resume ]]; then set -o pipefail; else set +o pipefail; fi
    fi
}

trap '{ burstlane_on_error "$?" "$BASH_COMMAND" "${PIPESTATUS[@]}"; } 2>/dev/null' ERR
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
}
