# shellcheck shell=bash disable=SC2154,SC2034
# What the wrapper tells the outside: the journal, which is the truth, and markers, which are hints.

set_now() {
  if [[ $EPOCHREALTIME ]]; then
    now=$((${EPOCHREALTIME//[!0-9]/} / 1000))
  else
    # BusyBox prints %3N as it is.
    now=$(date +%s%3N) && now=${now/\%3N/000}
  fi
}

# Appends one line of tab-separated fields.
record() {
  local IFS=$'\t' fields=("${@//\\/\\\\}")
  fields=("${fields[@]//$'\t'/\\t}")
  printf '%s\n' "${fields[*]//$'\n'/\\n}" >>"$journal"
}

# Returns 1 if another job holds this unit. A requeued job has the same id, and so re-enters.
claim_unit() {
  local holder
  if (set -C && printf 'claim\tjob=%s\tindex=%s\n' "$job_id" "$array_index" >"$journal") 2>/dev/null; then return; fi
  IFS=$'\t' read -r _ holder _ <"$journal" || fail "cannot write $journal; the disk may be full"
  [[ $holder == "job=$job_id" ]] && requeued=1
}

mark() {
  set_now
  : >"$events/$token.$unit.$1.$now"
} 2>/dev/null

# For news that repeats: renaming leaves one marker, however long nobody is watching.
mark_again() {
  set_now
  local marker=$events/$token.$unit.$1.$now
  mv -- "$last_marker" "$marker" || : >"$marker"
  last_marker=$marker
} 2>/dev/null

fail() {
  printf 'airflow-hpc: %s\n' "$1" >&2
  exit 1
}
