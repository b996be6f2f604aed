# shellcheck shell=bash disable=SC2154,SC2034,SC1011
# Measuring, with builtins and /proc. Nothing here may change how the payload ends.

# Sets tree to process $1 and its descendants.
list_tree() {
  local position file children
  tree=("$1")
  for ((position = 0; position < ${#tree[@]}; position++)); do
    for file in /proc/"${tree[position]}"/task/*/children; do
      read -ra children <"$file"
      tree+=("${children[@]}")
      children=()
    done
  done
} 2>/dev/null

sample_memory() {
  local pid text resident=0 virtual=0 virtual_peak=0 own
  [[ -e /proc/$$/task/$$/children ]] || return
  list_tree "$1"
  for pid in "${tree[@]}"; do
    IFS= read -rd '' text <"/proc/$pid/status"
    [[ $text =~ VmPeak:[^0-9]*([0-9]+)[^0-9]*([0-9]+).*VmHWM:[^0-9]*([0-9]+)[^0-9]*([0-9]+) ]] || continue
    ((virtual_peak += BASH_REMATCH[1], virtual += BASH_REMATCH[2], own = BASH_REMATCH[4]))
    ((BASH_REMATCH[3] > peak_kb)) && peak_kb=${BASH_REMATCH[3]}
    [[ $text =~ ^Name:.(srun|blaunch|jsrun)$'\n' ]] && saw_steps=1
    # Forked workers share pages, which only the proportional size counts once.
    if ((own > 8192 && ${#tree[@]} > 2)); then
      IFS= read -rd '' text <"/proc/$pid/smaps_rollup"
      [[ $text =~ $'\n'Pss:[^0-9]*([0-9]+) ]] && own=${BASH_REMATCH[1]}
    fi
    ((resident += own))
    text=
  done
  ((resident > rss_kb)) && rss_kb=$resident
  ((virtual > vmem_kb)) && vmem_kb=$virtual
  ((virtual_peak > peak_vmem_kb)) && peak_vmem_kb=$virtual_peak
  if [[ $enforce_memory && $memory_mb ]] && ((resident > memory_mb * 1024)); then
    over_limit=1
    kill -KILL -- "-$1" "${tree[@]:1}"
  fi
}

# Succeeds if a log has grown, until more has been written than the task log shows live.
logs_grew() {
  local stream text grew=1 reads reader
  for stream in 0 1; do
    ((log_bytes[stream] <= live_log_bytes)) || continue
    # On NFS, this test also flushes what the payload has written.
    [[ -s ${log_files[stream]} ]] || continue
    if [[ ! ${log_readers[stream]} ]]; then
      exec {reader}<"${log_files[stream]}" || continue
      log_readers[stream]=$reader
    fi
    for ((reads = 0; reads < 32; reads++)); do
      IFS= read -rd '' -n 65536 -u "${log_readers[stream]}" text || [[ $text ]] || break
      # A log of the script's own may start with older text, which is not shown and so not counted.
      [[ ${log_patterns[stream]} ]] || ((log_bytes[stream] += ${#text}))
      grew=0
    done
  done
  return "$grew"
}

# Runs beside the wrapper. Reads a process id, and samples that tree until the next line. Replies unless that is "q".
monitor() {
  local LC_ALL=C pid tick pause request pauses=(0.02 0.03 0.05 0.1 0.1 0.2 0.2 0.3) log_bytes=(0 0) log_readers=()
  local rss_kb peak_kb vmem_kb peak_vmem_kb saw_steps over_limit
  trap '' "${forwarded_signals[@]}" PIPE
  [[ $skims ]] && pauses=(1)
  while read -r pid; do
    [[ $pid == [0-9]* ]] || continue
    rss_kb=0 peak_kb=0 vmem_kb=0 peak_vmem_kb=0 saw_steps=0 over_limit=0
    for ((tick = 0; ; tick++)); do
      pause=${pauses[tick]:-0.5}
      read -rt "$pause" request && break
      # The wrapper is gone: the payload must not run on beside a retry.
      (($? > 128)) || { kill -KILL -- "-$pid"; return; }
      # The time ran out in the middle of the line.
      [[ $request ]] && break
      ((tick < 120 || tick % 10 == 0)) && sample_memory "$pid"
      # An object in a bucket takes only about one write a second, and each is charged for.
      [[ $local_logs ]] && ((tick != 5 && tick % 10)) && continue
      if [[ $live_logs ]] && ((tick > 3)) && logs_grew; then
        publish_logs "$((live_log_bytes + 1))"
        mark_again output
      fi
    done
    [[ $request == q ]] || echo "$pid $rss_kb $peak_kb $vmem_kb $peak_vmem_kb $saw_steps $over_limit"
  done
} 2>/dev/null

find_cgroup() {
  local controllers path
  while IFS=: read -r _ controllers path; do
    owns_cgroup "$path" || continue
    if [[ ,$controllers, == *,memory,* ]]; then
      path=/sys/fs/cgroup/memory$path
      cgroup_files=("$path/memory.oom_control" "$path/memory.usage_in_bytes" "$path/memory.max_usage_in_bytes")
      return
    elif [[ ! $controllers ]]; then
      while [[ ${path%/*} ]] && owns_cgroup "${path%/*}"; do path=${path%/*}; done
      path=/sys/fs/cgroup$path
      cgroup_files=("$path/memory.events" "$path/memory.current" "$path/memory.peak")
    fi
  done </proc/$$/cgroup
} 2>/dev/null

start_measuring() {
  local text
  find_cgroup
  # The payload's subshell (s) and GNU time (t) leave notes here. They are brief, as bash reads a pipe by bytes.
  exec {hpc_notes}<> <(:)
  # GNU time must sit out every signal, so it is used only where env can give them back to the payload.
  # Any signal ends a pack, whose short elements are spared that extra program.
  ((${#elements[@]} > 1)) || hpc_signal_restorer=(/usr/bin/env --default-signal --)
  if [[ -x /usr/bin/time ]] && /usr/bin/time -f %M "${hpc_signal_restorer[@]}" true &>/dev/null; then
    hpc_timer=(/usr/bin/time -o "/dev/fd/$hpc_notes" -f 't %M %w %c' -- "${hpc_signal_restorer[@]}")
  fi
  # The elements of a pack that take under a second are left to GNU time.
  ((${#elements[@]} > 1 && ${#hpc_timer[@]})) && skims=1
  coproc monitor_pipes { monitor; }
  exec {from_monitor}<&"${monitor_pipes[0]}" {to_monitor}>&"${monitor_pipes[1]}"
  read -r _ total_memory_kb _ </proc/meminfo
  IFS= read -rd '' -n 1000 text </proc/cpuinfo
  [[ $text =~ model\ name.:\ ([^$'\n']*) ]] && cpu_model=${BASH_REMATCH[1]}
} 2>/dev/null

# Sets counters to: CPU ticks of reaped children, six I/O counts, memory kills and memory in use.
read_counters() {
  local text words
  counters=('' '' '' '' '' '' '' '' '')
  read -ra words </proc/$$/stat && counters[0]=$((words[15] + words[16]))
  words=()
  IFS=$'\n: ' read -rd '' -a words </proc/$$/io
  [[ ${words[11]} ]] && counters[1]=${words[1]} counters[2]=${words[3]} counters[3]=${words[5]} \
    counters[4]=${words[7]} counters[5]=${words[9]} counters[6]=${words[11]}
  [[ ${cgroup_files[0]} ]] || return 0
  IFS= read -rd '' text <"${cgroup_files[0]}"
  [[ $text =~ oom_kill\ ([0-9]+) ]] && counters[7]=${BASH_REMATCH[1]}
  ((${#elements[@]} == 1)) && read -r text <"${cgroup_files[1]}" && counters[8]=$text
} 2>/dev/null

begin_measurement() {
  # Where nothing is staged between two elements, the last one's end is this one's beginning.
  if ((${#counters[@]} == 0 || ${#inputs[@]} + ${#outputs[@]})) || [[ $scratch$always_scratch ]]; then read_counters; fi
  before=("${counters[@]}")
  set_now
  started=$now
}

# The cgroup's peak includes the page cache, so take off all that files can account for.
cgroup_peak_less_files() {
  local peak read_in traffic kept
  [[ ${counters[8]} && ${counters[1]} ]] && read -r peak <"${cgroup_files[2]}" || return
  read_in=$((used[1] > used[5] ? used[1] : used[5]))
  traffic=$((read_in + (used[2] > used[6] ? used[2] : used[6]))) kept=${used[8]}
  fields+=("cgroup_peak_kb=$(((peak - before[8] - (traffic > kept ? traffic : kept)) / 1024))")
} 2>/dev/null

# Adds the figures to fields, and sets stage and out_of_memory.
end_measurement() {
  local names=(cpu_ticks rchar wchar syscr syscw read_bytes write_bytes) position used=() note reply
  set_now
  fields+=("start=$started" "realtime=$((now - started))")
  read_counters
  for position in "${!before[@]}"; do
    [[ ${counters[position]} && ${before[position]} ]] || continue
    used[position]=$((counters[position] - before[position]))
    [[ ${names[position]} ]] && fields+=("${names[position]}=${used[position]}")
  done
  ((used[7] > 0)) && out_of_memory=1
  ((${#elements[@]} == 1)) && cgroup_peak_less_files

  echo $'\nend' >&"$hpc_notes"
  while read -ra note -u "$hpc_notes" && [[ ${note[0]} != end ]]; do
    case ${note[0]} in
      t) fields+=("time_peak_kb=${note[1]}" "vol_ctxt=${note[2]}" "inv_ctxt=${note[3]}") ;;
      s) stage=${note[*]:1} ;;
    esac
  done

  if [[ $skims ]] && ((now - started < 900)); then
    echo q >&"$to_monitor"
    return 0
  fi
  echo r >&"$to_monitor" || return 0
  while read -rt 30 -a reply -u "$from_monitor"; do
    [[ ${reply[0]} == "$1" ]] || continue
    ((reply[1])) && fields+=("rss_kb=${reply[1]}" "peak_kb=${reply[2]}" "vmem_kb=${reply[3]}" "peak_vmem_kb=${reply[4]}")
    ((reply[5])) && uses_steps=${uses_steps:-1}
    ((reply[6])) && out_of_memory=1
    break
  done
} 2>/dev/null
