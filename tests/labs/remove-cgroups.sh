#!/usr/bin/env bash
# Remove the cgroups that slurmd made for the nodes named as arguments. Their processes are already killed.
shopt -s nullglob

tops=()
for node in "$@"; do
  tops+=(/sys/fs/cgroup/*/slurm_"$node" /sys/fs/cgroup/*/"$node"_slurmstepd.scope)
done
((${#tops[@]})) || exit 0

# A suspended job cannot die until it is thawed.
find "${tops[@]}" -name freezer.state -exec sh -c 'echo THAWED >"$1"' sh {} \;

for top in "${tops[@]}"; do
  for _ in {1..50}; do
    [[ -d $top ]] || break
    find "$top" -depth -type d -delete 2>/dev/null || sleep 0.1
  done
done
