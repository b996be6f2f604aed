# shellcheck shell=bash disable=SC2154,SC2034,SC2119,SC2120,SC1011
# Runs one unit: the elements that one scheduler job holds. $1 is the first unit of its submission.

forwarded_signals=("${fatal_signals[@]}" USR1 USR2 ALRM URG)
hpc_signals=("${forwarded_signals[@]}")
counters=() hpc_timer=() hpc_signal_restorer=() cgroup_files=() leftovers=() log_files=()
skims='' signal='' fatal='' requeued='' payload='' last_marker='' run_directory='' item=''
declare -A staged=() untouched=()

# Sets REPLY to the script's own process, below GNU time and the shell that waits to run post_exec.
find_script_process() {
  local depth=$(((${#hpc_timer[@]} > 0) + ${#hpc_post_exec})) children
  REPLY=$payload
  while ((depth--)); do
    children=()
    read -ra children <"/proc/$REPLY/task/$REPLY/children"
    ((${#children[@]})) || return
    REPLY=${children[${#children[@]} - 1]}
  done
} 2>/dev/null

# A warning such as USR1 is meant for the script alone. So is any signal where it has started steps,
# since srun would answer TERM by killing its ranks at once.
forward() {
  signal=$1 interrupted=1
  [[ " ${fatal_signals[*]} " == *" $1 "* ]] && fatal=$1
  [[ $payload ]] || return 0
  if [[ $1 != "$fatal" || $uses_steps ]] && find_script_process; then
    kill -s "$1" "$REPLY"
  else
    kill -s "$1" -- "-$payload"
  fi
} 2>/dev/null

choose_unit() {
  local line position
  unit=$(($1 + ${array_index:-$first_index} - first_index))
  if ((${#own_indices[@]})); then
    unit=
    for position in "${!own_indices[@]}"; do
      [[ ${own_indices[position]} == "$array_index" ]] && unit=$position && break
    done
  fi
  [[ $unit ]] && mapfile -t -s $((unit % units_per_file)) -n 1 line <"$hpc_control/units/$((unit / units_per_file))"
  [[ ${line[0]} ]] || fail "no work is recorded for array index $array_index in $hpc_control/units"
  eval "${line[0]}"
  journal=$hpc_control/journals/$unit
}

# Sets logs to where an element's output ends up, and log_files to where it is written.
choose_logs() {
  local stream names=(stdout stderr)
  logs=("$hpc_control/logs/$index.stdout" "$hpc_control/logs/$index.stderr")
  for stream in 0 1; do
    if [[ ${log_names[stream]} ]]; then
      logs[stream]=${log_names[stream]}
    elif [[ ${log_patterns[stream]} ]]; then
      resolve_log $((stream + 1)) "${log_patterns[stream]}"
      logs[stream]=$REPLY
    else
      continue
    fi
    [[ ${logs[stream]} == /* ]] || logs[stream]=$directory/${logs[stream]}
    [[ -d ${logs[stream]%/*}/ ]] || mkdir -p -- "${logs[stream]%/*}"
    # A named log starts empty. A script's own is the scheduler's to truncate or to append to.
    [[ ${log_names[stream]} && ! $requeued ]] && : >"${logs[stream]}"
    REPLY=0
    [[ -s ${logs[stream]} ]] && REPLY=$(stat -Lc %s -- "${logs[stream]}")
    record log "index=$index" "stream=${names[stream]}" "path=${logs[stream]}" "from=$REPLY"
  done
  log_files=("${logs[@]}")
  [[ $local_logs ]] || return 0
  log_files=("$local_logs/$index.stdout" "$local_logs/$index.stderr")
  [[ ${logs[0]} == "${logs[1]}" ]] && log_files[1]=${log_files[0]}
  # A new VM carries on after what the last one published.
  for stream in 0 1; do
    [[ $requeued && -s ${logs[stream]} ]] && cat -- "${logs[stream]}" >"${log_files[stream]}"
  done
}

# Copies logs that are written on the local disk: the first $1 bytes, or all.
publish_logs() {
  local stream
  [[ $local_logs ]] || return 0
  for stream in 0 1; do
    [[ -e ${log_files[stream]} ]] && head -c "${1:--0}" -- "${log_files[stream]}" >"${logs[stream]}"
  done
}

run_payload() {
  local pid
  begin_measurement
  set -m
  (
    exec {from_monitor}<&- {to_monitor}>&-
    exec >>"${log_files[0]}" 2>>"${log_files[1]}" || { hpc_stage "opening the logs" && exit 1; }
    cd -- "$run_directory" || { hpc_stage "entering its folder" && exit 1; }
    export HPC_WORKDIR=$run_directory HPC_SHARED=$shared HPC_CPUS=${cpus:-${granted_cpus:-1}}
    export HPC_MEMORY_MB=${memory_mb:-${granted_memory_mb:-$((total_memory_kb / 1024))}}
    [[ $cpus ]] && export OMP_NUM_THREADS=$cpus
    if [[ $is_array ]]; then export HPC_INDEX=$index HPC_ITEM=$item; else unset HPC_INDEX HPC_ITEM; fi
    [[ $own_folders ]] && pose_as_element "$index" "$array_size"
    [[ $own_folders$scratch ]] && pose_as_submitted_from "$run_directory"
    hpc_binds=("$run_directory" "$directory" "${hpc_control%/*}" "${shared%/*}" "${hpc_binds[@]}")
    hpc_launch "${words[@]}"
  ) &
  payload=$! pid=$!
  set +m
  echo "$pid" >&"$to_monitor"
  [[ $fatal ]] && forward "$fatal"
  while true; do
    interrupted=
    wait "$pid"
    status=$?
    kill -0 "$pid" && continue
    # A signal can come between bash reaping the payload and noting that. Another wait would never return.
    [[ $interrupted && $'\n'$(jobs -rp)$'\n' != *$'\n'$pid$'\n'* ]] || break
  done
  payload=
  kill -0 -- "-$pid" && leftovers+=("-$pid")
  end_measurement "$pid"
} 2>/dev/null

# A script can requeue itself and exit 0 before any signal arrives.
confirm() {
  still_running
  confirmation=$?
}

run_element() {
  local status='' stage='' problem='' out_of_memory='' cut_short=''
  fields=("index=$index") run_directory=$directory
  [[ $live_logs ]] || choose_logs
  if check_output_targets && { [[ ! $scratch$always_scratch ]] || enter_scratch; } && stage_in; then
    run_payload
    fields+=("exit=$status")
    # pre_exec can end the shell with status 0, and then the payload has not run.
    if [[ $stage != payload ]] && [[ $stage != post_exec || $status != 0 ]]; then
      fields+=("stage=${stage:-starting}")
      ((status)) || status=1
    fi
    [[ $out_of_memory ]] && fields+=(out_of_memory=1)
    ((${#elements[@]} == 1 && status == 0)) && [[ ! $fatal$out_of_memory ]] && confirm
    if [[ $fatal || $confirmation == 1 ]]; then
      cut_short=1
      fields+=("cut_short=${fatal:-scheduler}")
    fi
    [[ $run_directory == "$directory" ]] || leave_scratch
    if [[ ! $problem ]] && ((${#outputs[@]})); then
      if ! cd -- "$directory"; then
        problem="the folder $directory is gone"
      elif [[ $status == 0 && ! $out_of_memory$cut_short ]]; then
        publish_logs
        stage_out
      elif [[ $stage_on_error ]]; then
        publish_logs
        stage_out lenient
      fi
    fi
  fi
  remove_scratch
  publish_logs
  set_now
  record element "${fields[@]}" "complete=$now" ${problem:+"problem=$problem"} || problem=unrecorded
  if [[ $status != 0 || $problem$out_of_memory$cut_short ]]; then exit_status=$((status ? status : 1)); fi
}

load_element() {
  index=${1%% *} directory=$base_directory item=${1%% *}
  [[ $own_folders ]] && directory=$base_directory/$index
  eval "${1#* }"
}

# After a requeue, what a pack has finished is not run again. Its last element may have asked for the requeue.
find_finished() {
  local line last=''
  while IFS= read -r line; do
    [[ $line == element$'\t'* ]] || continue
    [[ $last ]] && finished[last]=1
    last=
    [[ $line =~ $'\t'(stage|out_of_memory|cut_short|problem)= ]] && continue
    [[ $line =~ ^element.index=([0-9]+).*$'\t'exit=0$'\t' ]] && last=${BASH_REMATCH[1]}
  done <"$journal"
}

# As a scheduler does, end what the payload left behind; if it was told to stop, give it time to.
end_leftovers() {
  local deadline=$((SECONDS + 15)) # LSF kills the wrapper itself after 20 s.
  ((${#leftovers[@]})) || return 0
  # LSF begins with INT, which a script's background jobs ignore.
  [[ $fatal == INT ]] && kill -TERM -- "${leftovers[@]}"
  while [[ $fatal && ! $uses_steps ]] && ((SECONDS < deadline)) && kill -0 -- "${leftovers[@]}"; do sleep 0.1; done
  kill -KILL -- "${leftovers[@]}"
} 2>/dev/null

main() {
  local name element folders=() finished=() next_progress=2
  exit_status=0 confirmation=''
  [[ -e $hpc_control/cancelled ]] && fail "this job was cancelled before it started"
  # A late duplicate or requeue would run beside the task's next try.
  [[ -e $hpc_control/outcome.json ]] && fail "Airflow has already collected this job, so it does not run again"
  choose_unit "${1:-0}"
  if ! claim_unit; then
    echo "airflow-hpc: another job holds $journal, so this duplicate does nothing" >&2
    exit 0
  fi
  # shellcheck disable=SC2064
  for name in "${forwarded_signals[@]}"; do trap "forward $name" "$name"; done
  trap : PIPE
  trap remove_scratch EXIT
  [[ $requeued && ! $restarts_packs ]] && find_finished
  [[ $other_nodes ]] && uses_steps=nodes
  [[ $has_workdir ]] && always_scratch=''
  [[ $local_logs ]] && mkdir -p -- "$local_logs"
  if [[ $own_folders ]] && ((${#elements[@]})); then
    folders=("${elements[@]%% *}")
    (cd -- "$base_directory" && mkdir -p -- "${folders[@]}")
  fi
  if ((unit == 0)) && [[ -e $hpc_control/carried ]]; then link_carried_elements || fail "$problem"; fi
  if [[ $live_logs ]]; then
    load_element "${elements[0]}"
    choose_logs
  fi
  start_measuring
  set_now
  record start "at=$now" "elements=${#elements[@]}" "node=$node" "cpu_model=$cpu_model" "total_memory_kb=$total_memory_kb" \
    "memory_mb=$granted_memory_mb" ${restarts_packs:+afresh=1} "${extra_trace[@]/#/trace.}" ||
    fail "cannot write $journal; the disk may be full"
  mark start

  for element in "${elements[@]}"; do
    [[ $signal || -e $hpc_control/cancelled ]] && exit_status=$((exit_status ? exit_status : 1)) && break
    load_element "$element"
    [[ ${finished[index]} ]] || run_element
    if ((${#elements[@]} > 1 && SECONDS >= next_progress)); then
      next_progress=$((SECONDS + 5))
      mark_again progress
    fi
  done

  [[ $confirmation || $fatal ]] || { ((exit_status == 0 || ${#elements[@]} > 1)) && confirm; }
  [[ $confirmation == 0 ]] || confirmation=''
  # Some schedulers record no cause, and then this status is the only sign of a limit.
  [[ $fatal ]] && exit_status=$((128 + $(kill -l "$fatal")))
  end_leftovers
  set_now
  record end "at=$now" "signal=$signal" "confirmed=${confirmation:+1}" "steps=$uses_steps" || exit_status=1
  mark end
  exit "$exit_status"
}

main "$@"
