#!/bin/sh
# This stands in for srun. Every node runs the batch script, and here starts its share of a step's
# tasks. shell.py fills in the two lists of options, and drops these comments.
set -f
refuse() {
    echo "srun: $1 can't be honoured here. Submit the script with sbatch." >&2
    exit 2
}
count() { case $1 in '' | *[!0-9]* | 0*) refuse "$option=$value" ;; esac }

nodes= tasks= each= only= except= skipped=0 output= errors= gpus= gpus_in_all= isolated=
gpus_per_task=${BURSTLANE_GPUS_PER_TASK:-} tasks_per_gpu=${BURSTLANE_TASKS_PER_GPU:-1}
kills=${SLURM_KILL_BAD_EXIT:-0}
while [ $# -gt 0 ]; do
    value=
    case $1 in
        --) shift && break ;;
        --*=*) option=${1%%=*} value=${1#*=} ;;
        @VALUED@) option=$1 value=${2:-} && shift ;;
        --* | -?) option=$1 ;;
        -*)
            value=${1#-?} && option=${1%"$value"}
            case $option in
                @VALUED@ | -K) ;;
                *) shift && set -- "$option" "-$value" "$@" && continue ;;
            esac
            ;;
        *) break ;;
    esac
    shift
    case $option=$value in
        -n=* | --ntasks=*) count "$value" && tasks=$value ;;
        -N=* | --nodes=*) count "${value%-*}" && nodes=${value%-*} ;;
        --ntasks-per-node=* | --tasks-per-node=*) count "$value" && each=$value ;;
        -w=* | --nodelist=*) only=$(echo "$value" | tr ', ' '\n\n') ;;
        -x=* | --exclude=*) except=$value ;;
        -r=* | --relative=*) count $((value + 1)) && skipped=$value ;;
        -c=* | --cpus-per-task=*) export SLURM_CPUS_PER_TASK="$value" ;;
        -D=* | --chdir=*) cd "$value" || exit ;;
        -o=* | --output=*) output=$value ;;
        -e=* | --error=*) errors=$value ;;
        -K=* | --kill-on-bad-exit=*) kills=${value:-1} ;;
        --gres=none | --gres=gpu*:0 | -G=0 | --gpus=0) gpus=0 ;;
        --gres=gpu) gpus=1 ;;
        --gres=gpu:* | --gpus-per-node=*) count "${value##*:}" && gpus=${value##*:} ;;
        -G=* | --gpus=*) count "${value##*:}" && gpus_in_all=${value##*:} ;;
        --gpu-bind=none) isolated=no ;;
        --gpus-per-task=* | --gpu-bind=per_task:*) count "${value##*:}" && gpus_per_task=${value##*:} ;;
        --export=ALL,*) IFS=, && for pair in ${value#ALL,}; do export "${pair?}"; done && unset IFS ;;
        @HARMLESS@) ;;
        *) refuse "$option${value:+=$value}" ;;
    esac
done
[ $# -gt 0 ] || refuse "a step with no command"

# The step's nodes are those that it names, and then the job's first ones.
chosen= others= available=0 named=0
for name in $(echo "$SLURM_JOB_NODELIST" | tr , ' '); do
    if echo "$only" | grep -qxF "$name"; then
        chosen="$chosen $name" named=$((named + 1)) available=$((available + 1))
    elif [ "$skipped" -gt 0 ]; then
        skipped=$((skipped - 1))
    else
        case ,$except, in *,"$name",*) ;; *) others="$others $name" available=$((available + 1)) ;; esac
    fi
done
[ "$named" -eq "$(echo "$only" | sort -u | grep -c .)" ] || refuse "a node outside the job's $SLURM_JOB_NODELIST"
[ "$named" -eq 0 ] || : "${nodes:=$named}"
[ -z "$each" ] || [ -z "$tasks" ] || : "${nodes:=$(((tasks + each - 1) / each))}"
: "${nodes:=$((SLURM_JOB_NUM_NODES < available ? SLURM_JOB_NUM_NODES : available))}"
[ "$nodes" -le "$available" ] && [ "$nodes" -gt 0 ] || refuse "a step on $nodes of $available nodes"
[ -z "$each" ] || : "${tasks:=$((nodes * each))}"
[ -z "${SLURM_NTASKS_PER_NODE:-}" ] || [ "$nodes" -eq "$BURSTLANE_NODES" ] ||
    : "${tasks:=$((nodes * SLURM_NTASKS_PER_NODE))}"
: "${tasks:=${SLURM_NTASKS:-$((nodes * ${SLURM_NTASKS_PER_NODE:-1}))}}"
[ "$tasks" -ge "$nodes" ] || nodes=$tasks
step=$(printf '%s\n' $chosen $others | head -n "$nodes")

# This is the usual way to ask for the first node's address, and every node needs the answer.
if [ "$nodes" -eq 1 ] && [ "${1##*/}" = hostname ] && [ "$BURSTLANE_NODES" -gt 1 ]; then
    [ "$step" = "$BURSTLANE_FIRST_ADDRESS" ] || refuse "asking for the address of any node but the first"
    exec hostname
fi
position=$(echo "$step" | grep -nxF "$BURSTLANE_THIS_NODE") || exit 0
position=$((${position%%:*} - 1))

each=$((tasks / nodes)) extra=$((tasks % nodes))
first=$((position * each + (position < extra ? position : extra)))
each=$((each + (position < extra)))
[ -z "$gpus_in_all" ] || gpus=$(((gpus_in_all + nodes - 1) / nodes))
devices=${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((${SLURM_GPUS_ON_NODE:-0} - 1)))}
needed=${gpus:-$(((each + tasks_per_gpu - 1) / tasks_per_gpu * ${gpus_per_task:-0}))}
[ "$needed" -le "${SLURM_GPUS_ON_NODE:-0}" ] || refuse "a step with more GPUs than the job has"
case $gpus in
    '') ;;
    0) export CUDA_VISIBLE_DEVICES= && isolated=no ;;
    *) export CUDA_VISIBLE_DEVICES="$(echo "$devices" | cut -d, -f"1-$gpus")" ;;
esac
export SLURM_NTASKS="$tasks" SLURM_NPROCS="$tasks" SLURM_STEP_NUM_TASKS="$tasks"
export SLURM_NNODES="$nodes" SLURM_STEP_NUM_NODES="$nodes" SLURM_NODEID="$position"
export SLURM_STEP_NODELIST="$(echo $step | tr ' ' ,)" SLURMD_NODENAME="$BURSTLANE_THIS_NODE"
export SLURM_GTIDS="$(seq -s, "$first" $((first + each - 1)))" SLURM_STEP_GPUS="$devices"
export SLURM_LAUNCH_NODE_IPADDR="$BURSTLANE_FIRST_ADDRESS" BURSTLANE_IN_STEP=yes

file_named() {
    [ "$1" != none ] || set -- /dev/null
    echo "$1" | sed "s/%[0-9]*[jJ]/$SLURM_JOB_ID/g; s/%x/$SLURM_JOB_NAME/g; s/%[0-9]*t/$SLURM_PROCID/g
        s/%[0-9]*n/$SLURM_NODEID/g; s/%N/$SLURMD_NODENAME/g; s/%[0-9]*s/0/g; s/%u/${USER:-}/g
        s/%[0-9]*A/${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}/g; s/%[0-9]*a/${SLURM_ARRAY_TASK_ID:-0}/g"
}

# become_task LOCAL_ID COMMAND...
become_task() {
    export SLURM_LOCALID="$1" SLURM_PROCID=$((first + $1))
    if [ -n "$gpus_per_task" ] && [ -z "$isolated" ]; then
        from=$(($1 / tasks_per_gpu * gpus_per_task + 1))
        export CUDA_VISIBLE_DEVICES="$(echo "$devices" | cut -d, -f"$from-$((from + gpus_per_task - 1))")"
    fi
    if [ "$tasks" -gt "$nodes" ]; then
        export RANK="$SLURM_PROCID" LOCAL_RANK="$1" WORLD_SIZE="$tasks" LOCAL_WORLD_SIZE="$each"
    fi
    [ -z "$output" ] || exec >>"$(file_named "$output")" 2>&1
    [ -z "$errors" ] || exec 2>>"$(file_named "$errors")"
    shift
    exec "$@"
}

[ "$each" -gt 1 ] || become_task 0 "$@"
# Slurm gives every task the whole of srun's input, such as a here-document.
input=$(mktemp) || exit
trap 'rm -f "$input"' EXIT
head -c 67108865 >"$input"
[ "$(wc -c <"$input")" -le 67108864 ] || refuse "an input of over 64 MiB for several tasks"
pids= code=0
for id in $(seq 0 $((each - 1))); do
    become_task "$id" "$@" <"$input" &
    pids="$pids $!"
done
while [ -n "$pids" ]; do
    living=
    for pid in $pids; do
        if [ "$kills" != 0 ] && kill -0 "$pid" 2>/dev/null; then living="$living $pid" && continue; fi
        wait "$pid"
        last=$?
        [ "$last" -le "$code" ] || code=$last
    done
    pids=$living
    if [ -n "$pids" ] && [ "$code" -ne 0 ]; then kill $pids 2>/dev/null; wait; break; fi
    [ -z "$pids" ] || sleep 0.2
done
exit "$code"
