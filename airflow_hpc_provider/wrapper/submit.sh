# shellcheck shell=bash
# Usage: bash submit.sh ATTEMPT GROUP FIRST_UNIT UNITS
# Asks the scheduler once per attempt number, however often and from wherever this is run.

control=${BASH_SOURCE[0]%/*}
attempt=$control/attempts/$1
seconds=${HPC_SUBMIT_SECONDS:-150}

# A dropped connection must not come between the scheduler's reply and its record.
trap '' HUP
set -C
if ! exec 3>"$attempt"; then
  [[ -e $attempt ]]
  exit
fi
if ! printf '%s %s %s %(%s)T\n' "$2" "$3" "$4" -1 >&3; then
  # The disk is full. Nothing was asked, so the number is free again.
  rm -f -- "$attempt"
  exit 1
fi
# On NFS, closing is what shows the claim to other hosts.
exec 3>&-
{
  if [[ -e $control/cancelled ]]; then
    printf 'cancelled before submission'
  else
    timeout -k 5 "$seconds" bash "$control/submission.$2" "$4" < <(
      cat -- "$control/job.$2"
      echo " $3"
    )
  fi
  printf '\nexit %d\n' "$?"
} >>"$attempt" 2>&1
