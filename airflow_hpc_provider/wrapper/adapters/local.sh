# shellcheck shell=bash disable=SC2034
job_id=${HPC_LOCAL_JOB_ID:-$job_id}
array_index=$HPC_LOCAL_INDEX
enforce_memory=1
unset HPC_LOCAL_JOB_ID HPC_LOCAL_INDEX
# The scheduler's lock must not pass to a daemon that the payload leaves behind.
exec 9>&-
