# shellcheck shell=bash disable=SC2034,SC2154
job_id=${SLURM_ARRAY_JOB_ID:-${SLURM_JOB_ID:-$job_id}}
array_index=$SLURM_ARRAY_TASK_ID
node=${SLURMD_NODENAME:-$node}
((${SLURM_JOB_NUM_NODES:-1} > 1 || ${SLURM_HET_SIZE:-1} > 1)) && other_nodes=1
truncate_logs=
extra_trace=("queue=$SLURM_JOB_PARTITION")
granted_cpus=$SLURM_CPUS_PER_TASK
granted_memory_mb=$((${SLURM_MEM_PER_NODE:-0} + ${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-1}))
((granted_memory_mb)) || granted_memory_mb=

# scontrol costs the controller less than squeue, and no variable in a profile filters it. The state is
# the first word of a line, which a name on the line before cannot imitate.
still_running() {
  local reply
  [[ $SLURM_JOB_ID ]] || return 0
  reply=$(timeout 10 scontrol show job "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${array_index:+_$array_index}" 2>/dev/null)
  [[ $reply =~ $'\n'\ +JobState=([A-Z_]+) ]] || return 2
  case ${BASH_REMATCH[1]} in
    RUNNING) return 0 ;;
    COMPLETING | PENDING | REQUEUE* | SPECIAL_EXIT | CANCELLED | TIMEOUT | PREEMPTED | NODE_FAIL) return 1 ;;
    *) return 2 ;;
  esac
}

# Sets REPLY to pattern $1 as SLURM would fill it in, had it given this element its own index.
fill_pattern() {
  local rest=$1 value
  REPLY=
  [[ $rest == *\\* ]] && REPLY=${rest//\\/} && return
  while [[ $rest =~ ^([^%]*)%([0-9]*)(.)(.*)$ ]]; do
    case ${BASH_REMATCH[3]} in
      a) value=$index ;;
      A) value=$job_id ;;
      j | J) value=$SLURM_JOB_ID ;;
      n | t) value=0 ;;
      N) value=$node ;;
      s) value='batch' ;;
      u) value=$SLURM_JOB_USER ;;
      x) value=$SLURM_JOB_NAME ;;
      %) value=% ;;
      *) value=%${BASH_REMATCH[3]} ;;
    esac
    [[ ${BASH_REMATCH[3]} == [aAjnt] ]] && printf -v value "%0${BASH_REMATCH[2]}d" "$value"
    REPLY+=${BASH_REMATCH[1]}$value rest=${BASH_REMATCH[4]}
  done
  REPLY+=$rest
}

resolve_log() {
  if [[ $own_folders ]]; then
    fill_pattern "$2"
    [[ $REPLY == /* ]] || REPLY=$directory/$REPLY
  else
    # SLURM has filled in the pattern and opened the file.
    REPLY=$(readlink "/proc/$$/fd/$1")
    [[ $REPLY == /* ]] || REPLY=$2
  fi
  # SLURM is told to append, so that elements which do not run again keep their logs.
  if [[ $truncate_logs && $2 =~ %[0-9]*a && -f $REPLY ]]; then : >"$REPLY"; fi
}

pose_as_submitted_from() { export SLURM_SUBMIT_DIR=$1; }

pose_as_element() {
  export SLURM_ARRAY_TASK_ID=$1 SLURM_ARRAY_TASK_COUNT=$2 SLURM_ARRAY_TASK_MIN=0 SLURM_ARRAY_TASK_MAX=$(($2 - 1))
}

owns_cgroup() { [[ $1 == */step_batch* ]]; }
