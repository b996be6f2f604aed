# shellcheck shell=bash disable=SC2034,SC2154
job_id=${HPC_BATCH_JOB_ID:-$job_id}
array_index=${HPC_BATCH_ARRAY:+$BATCH_TASK_INDEX}
granted_cpus=${HPC_BATCH_CPUS:-$(nproc)}
# At its own limit Batch may stop the container without warning, and the job's files would go with the VM.
[[ $HPC_BATCH_SECONDS ]] && ({ sleep "$HPC_BATCH_SECONDS" && kill -TERM $$; } &) &>/dev/null
unset HPC_BATCH_JOB_ID HPC_BATCH_ARRAY HPC_BATCH_CPUS HPC_BATCH_SECONDS

# The container's host name means nothing outside it. Batch names the VM.
node=
# A VM is often larger than was asked for, and several tasks may share it.
enforce_memory=1

# The bucket's mount is slow, keeps neither modes nor times, and shows a write only once its file is closed.
always_scratch=1
copy_options=(-R)
local_logs=$scratch_root/airflow-hpc-logs

# Docker gives a container its own view of the cgroups.
owns_cgroup() { [[ $1 == / ]]; }
