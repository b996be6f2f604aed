# shellcheck shell=bash
# Usage: SLOTS_PER_RANK COMMAND...
# Starts a command once per rank of an LSF job. Left alone, blaunch would start one per slot.

slots=$1 hosts=() started=() result=0
shift
read -ra allocation <<<"$LSB_MCPU_HOSTS"
for ((position = 0; position < ${#allocation[@]}; position += 2)); do
  for ((left = allocation[position + 1]; left >= slots; left -= slots)); do hosts+=("${allocation[position]}"); done
done
if ((${#hosts[@]} == 0)); then
  echo "No host of this job has $slots slots: LSB_MCPU_HOSTS is '$LSB_MCPU_HOSTS'." >&2
  exit 1
fi
type -P blaunch >/dev/null && exec blaunch -no-shell -z "${hosts[*]}" "$@"

# volclava has no blaunch.
for position in "${!hosts[@]}"; do
  remote=()
  [[ ${hosts[position]} == "${hosts[0]}" ]] || remote=(lsrun -m "${hosts[position]}")
  LSF_PM_TASKID=$((position + 1)) "${remote[@]}" "$@" &
  started+=("$!")
done
for pid in "${started[@]}"; do wait "$pid" || result=$?; done
exit "$result"
