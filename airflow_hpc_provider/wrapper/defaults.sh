# shellcheck shell=bash disable=SC2034
# What a backend's adapter may override. The adapter is read after this file.

job_id=$$          # The same for every element of an array, and after a requeue.
array_index=       # The scheduler's own index; empty outside an array.
node=$HOSTNAME     # As the scheduler names it.
other_nodes=       # Not empty if the job holds more than this node.
granted_cpus=      # Per rank, where the scheduler tells the job.
granted_memory_mb= # On this node, likewise.
enforce_memory=    # Not empty if only the wrapper can hold the job to its memory limit.
extra_trace=()     # Trace fields, as name=value.
scratch_root=${TMPDIR:-/tmp}
always_scratch= # Not empty if the job's folder is no place to compute.
copy_options=(-a --reflink=auto --remove-destination) # Never write through a link.
local_logs= # A folder to write the logs in, where the job's folder shows a file only once it is closed.

restarts_packs= # Not empty if a requeue comes so late that any finished element may have asked for it.
# A job that got one of these was cut short, even if its script then exits 0.
fatal_signals=(TERM INT HUP QUIT XCPU)

# Returns 0 if the scheduler says that this job is running, 1 if it says that the job is being ended or
# requeued, and 2 without a clear reply. Must return within seconds.
still_running() { true; }

# Sets REPLY to the file that the script's own log pattern $2 names for descriptor $1.
resolve_log() { REPLY=$2; }

# Export the scheduler's own variables as if the payload had been submitted by hand: from folder $1, or
# as element $1, from 0, of an array of $2. Packs, splits and retries number the real ones differently.
pose_as_submitted_from() { :; }
pose_as_element() { :; }

# Succeeds if the cgroup whose path is $1 holds this job and nothing else.
owns_cgroup() { false; }
