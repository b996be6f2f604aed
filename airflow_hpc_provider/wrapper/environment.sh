# shellcheck shell=bash
# Read first. The wrapper's variables are in lower case, and so may the job's be: keep the two apart.
# None of ours starts with h but hpc_..., which is reserved.

hpc_find_lower_case() {
  hpc_names=("${!a@}" "${!b@}" "${!c@}" "${!d@}" "${!e@}" "${!f@}" "${!g@}" "${!i@}" "${!j@}" "${!k@}" "${!l@}"
    "${!m@}" "${!n@}" "${!o@}" "${!p@}" "${!q@}" "${!r@}" "${!s@}" "${!t@}" "${!u@}" "${!v@}" "${!w@}" "${!x@}"
    "${!y@}" "${!z@}")
}

hpc_inherited=()
hpc_find_lower_case
for hpc_name in "${hpc_names[@]}"; do hpc_inherited+=("$hpc_name=${!hpc_name}"); done
unset -v "${hpc_names[@]}"

# In the payload's subshell. Unsetting a local variable uncovers any outer one of its name.
hpc_restore_environment() {
  for _ in 1 2 3; do
    hpc_find_lower_case
    unset -v "${hpc_names[@]}"
  done
  ((${#hpc_inherited[@]} == 0)) || export "${hpc_inherited[@]?}"
}

# So that a user's line that calls a program such as "match" gets the program.
hpc_forget_functions() {
  local hpc_flags hpc_name
  while read -r _ hpc_flags hpc_name; do
    [[ $hpc_flags == -f && $hpc_name != hpc_* ]] && unset -f "$hpc_name"
  done < <(declare -F)
}
