# shellcheck shell=bash disable=SC2034,SC2154
job_id=${LSB_JOBID:-$job_id}
[[ ${LSB_JOBINDEX:-0} == 0 ]] || array_index=$LSB_JOBINDEX
read -ra lsf_hosts <<<"$LSB_MCPU_HOSTS"
node=${lsf_hosts[0]:-$node}
((${#lsf_hosts[@]} > 2)) && other_nodes=1
extra_trace=("queue=$LSB_QUEUE")
restarts_packs=1
# USR2 is how LSF ends a job at its run limit.
fatal_signals+=(USR2)
# This was set for bsub, which passes its whole environment on.
unset LSB_NTRIES

has_output_targets() {
  local position
  for ((position = 0; position < ${#outputs[@]}; position += 4)); do
    [[ ${outputs[position]} == find ]] || return 0
  done
  return 1
}

# An event log can be huge, and the watcher reads it once for all jobs. A job reads it itself to keep an
# interrupted run's outputs from their targets, or to finish sooner.
is_history_worth_reading() {
  if [[ $array_index ]]; then
    ((SECONDS >= 60)) && has_output_targets
  else
    [[ $VOLCLAVA_VERSION ]] || has_output_targets
  fi
}

# After brequeue, bjobs goes on saying RUN, and then DONE. Only the history tells at once.
still_running() {
  local history run
  [[ $LSB_JOBID ]] || return 0
  is_history_worth_reading || return 2
  history=$(LSB_NTRIES=1 PATH=$PATH${LSF_BINDIR:+:$LSF_BINDIR} timeout 5 bhist -l "$job_id${array_index:+[$array_index]}")
  run=${history##*: Starting (}
  # It may be unreadable, cut short, or end with an earlier run.
  [[ $run == "$history" || $run != *"Summary of time"* || $run =~ :\ (Done|Exited|Pending|Unknown) ]] && return 2
  [[ $run == *": Signal <REQUEUE"* ]] && return 1
  # IBM's LSF can publish its log late, so there the lack of a request proves nothing.
  [[ $VOLCLAVA_VERSION && $run != *": Signal <KILL"* ]] || return 2
} 2>/dev/null

# LSF would spool these files until the end, so it is never told of them.
resolve_log() {
  local number=${array_index:-0}
  # Packs, splits and retries give several elements the same real index.
  [[ $own_folders ]] && number=$((index + 1))
  REPLY=${2//%J/$job_id}
  REPLY=${REPLY//%I/$number}
  [[ $REPLY == /* ]] || REPLY=$directory/$REPLY
  [[ $lsf_overwrite == *$1* && -f $REPLY ]] && : >"$REPLY"
  return 0
}

pose_as_submitted_from() { export LS_SUBCWD=$1; }

# blaunch finds its job by the real index.
pose_as_element() { [[ $uses_steps ]] || export LSB_JOBINDEX=$(($1 + 1)) LSB_JOBINDEX_END=$2; }

owns_cgroup() { [[ $1 == */job."$job_id"[.[]* ]]; }
