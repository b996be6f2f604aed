# shellcheck shell=bash
# The local scheduler. Each job has a folder under $root: its script, a record per element, and a lock
# that the kernel holds for as long as any of its wrappers lives.

# run_element FOLDER SECONDS INDEX
local_run_element() {
  local record=$1/element.${3:-only} status
  [[ -e $1/cancelled ]] && return
  HPC_LOCAL_JOB_ID=${1##*/} HPC_LOCAL_INDEX=$3 timeout --foreground -k 30 "$2" bash "$1/script" &
  printf '%(%s)T %s' -1 "$!" >"$record"
  [[ -e $1/cancelled ]] && kill "$!"
  wait "$!"
  status=$?
  printf ' %(%s)T %s' -1 "$status" >>"$record"
}

# submit ROOT NAME SECONDS LOG UNITS AT_ONCE; UNITS is empty for a plain job, whose script is on stdin.
local_submit() {
  local id folder
  mkdir -p -- "$1" || return
  printf -v id '%(%s)T000' -1
  until mkdir -- "$1/$id" 2>/dev/null; do
    [[ -e $1/$id ]] || { echo "cannot write in $1"; return 1; }
    ((id++))
  done
  folder=$1/$id
  cat >"$folder/script" || return
  exec 9>"$folder/lock" && flock 9 || return
  printf '%s\n%(%s)T\n%s\n%s\n%s\n%s\n' "$HOSTNAME" -1 "$5" "$3" "$(id -un)" "$2" >"$folder/job" || return
  # shellcheck disable=SC2016
  { if [[ $5 ]]; then seq 0 $(($5 - 1)); else echo; fi; } | setsid -f xargs -d '\n' -n 1 -P "$6" \
    bash -c "$(declare -f local_run_element)"'; local_run_element "$@"; true' local "$folder" "$3" &>>"$4" || return
  echo "local job $id"
}

# report FOLDER...: a line for each job, then one for each element that has started.
local_report() {
  local folder record facts alive cancelled
  echo "host $HOSTNAME"
  for folder; do
    mapfile -t facts 2>/dev/null <"$folder/job" || continue
    alive=0 cancelled=0
    [[ -e $folder/ended ]] || if flock -ns "$folder/lock" true; then
      [[ ${facts[0]} == "$HOSTNAME" ]] && : >"$folder/ended"
    else alive=1; fi
    [[ -e $folder/cancelled ]] && cancelled=1
    echo "job ${folder##*/} $alive $cancelled ${facts[0]} ${facts[1]} ${facts[2]:--} ${facts[3]} ${facts[4]} ${facts[5]}"
    for record in "$folder"/element.*; do
      read -ra facts 2>/dev/null <"$record"
      [[ -s $record ]] && echo "element ${record##*.} ${facts[*]}"
    done
  done
  return 0
}

# cancel FOLDER...
local_cancel() {
  local folder record facts
  for folder; do
    read -r facts 2>/dev/null <"$folder/job" || continue
    [[ $facts == "$HOSTNAME" ]] || { echo "job ${folder##*/} runs on $facts, and this is $HOSTNAME" >&2; return 1; }
    flock -ns "$folder/lock" true && continue
    : >"$folder/cancelled"
    for record in "$folder"/element.*; do
      read -ra facts 2>/dev/null <"$record"
      # The descriptor shows that the process id has not been reused.
      ((${#facts[@]} == 2)) && [[ /proc/${facts[1]}/fd/9 -ef $folder/lock ]] && kill "${facts[1]}"
    done
  done
  return 0
}
