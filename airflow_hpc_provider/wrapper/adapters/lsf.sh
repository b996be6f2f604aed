# shellcheck shell=bash disable=SC2034,SC2154
job_id=${LSB_JOBID:-$job_id}
[[ ${LSB_JOBINDEX:-0} == 0 ]] || array_index=$LSB_JOBINDEX
read -ra lsf_hosts <<<"$LSB_MCPU_HOSTS"
node=${lsf_hosts[0]:-$node}
((${#lsf_hosts[@]} > 2)) && other_nodes=1
extra_trace=("queue=$LSB_QUEUE")
# USR2 is how LSF ends a job at its run limit.
fatal_signals+=(USR2)
# This was set for bsub, which passes its whole environment on.
unset LSB_NTRIES

ask_lsf() {
  LSB_NTRIES=1 PATH=$PATH${LSF_BINDIR:+:$LSF_BINDIR} timeout 10 "$@" "$job_id${array_index:+[$array_index]}"
} 2>/dev/null

# A job stays RUN for seconds after brequeue. Its history tells at once, but is too costly to read for every job.
asked_for_requeue() {
  local history
  grep -qs brequeue "$hpc_control"/{script,pre_exec,post_exec} || return
  history=$(ask_lsf bhist -l)
  [[ ${history##*: Starting (} == *": Signal <REQUEUE"* ]]
}

still_running() {
  local reply row=$'\n'"$job_id +[^ ]+ +([A-Z]+) "
  [[ $LSB_JOBID ]] || return 0
  asked_for_requeue && return 1
  reply=$(ask_lsf bjobs -w)
  [[ $reply =~ $row ]] || return 2
  case ${BASH_REMATCH[1]} in
    RUN) return 0 ;;
    EXIT) return 1 ;;
    # PEND may come from a snapshot that is older than this job's start.
    *) return 2 ;;
  esac
}

# LSF would spool these files until the end, so it is never told of them.
resolve_log() {
  REPLY=${2//%J/$job_id}
  REPLY=${REPLY//%I/${array_index:-0}}
  [[ $REPLY == /* ]] || REPLY=$directory/$REPLY
  [[ $lsf_overwrite == *$1* && -f $REPLY ]] && : >"$REPLY"
  return 0
}

pose_as_submitted_from() { export LS_SUBCWD=$1; }

# blaunch finds its job by the real index.
pose_as_element() { [[ $uses_steps ]] || export LSB_JOBINDEX=$(($1 + 1)) LSB_JOBINDEX_END=$2; }

owns_cgroup() { [[ $1 == */job."$job_id"[.[]* ]]; }
