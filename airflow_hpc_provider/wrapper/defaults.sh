# shellcheck shell=bash disable=SC2034
# What a backend's adapter may override. The adapter is read after this file.

job_id=$$       # The same for every element of an array, and after a requeue.
array_index=    # The scheduler's own index; empty outside an array.
node=$HOSTNAME  # As the scheduler names it.
other_nodes=    # Not empty if the job holds more than this node.
enforce_memory= # Not empty if only the wrapper can hold the job to its memory limit.
scratch_root=${TMPDIR:-/tmp}
always_scratch= # Not empty if the job's folder is no place to compute.
copy_options=(-a --reflink=auto)
local_logs= # A folder to write the logs in, where the job's folder shows a file only once it is closed.

# Succeeds if the scheduler says that this job is running. Must return within seconds.
still_running() { true; }

# Sets REPLY to the file that the script's own log pattern $2 names for descriptor $1.
resolve_log() { REPLY=$2; }

# Succeeds if the cgroup whose path is $1 holds this job and nothing else.
owns_cgroup() { false; }
