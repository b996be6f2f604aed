# shellcheck shell=bash disable=SC2154
# The payload's subshell. The user's variables arrive here, so ours all start with hpc_.

hpc_stage() { echo "s $*" >&"$hpc_notes"; }

hpc_load_modules() {
  local hpc_file hpc_module hpc_loaded
  for hpc_file in "$MODULESHOME/init/bash" /etc/profile.d/{modules,lmod,z00_lmod}.sh; do
    # shellcheck disable=SC1090
    type module &>/dev/null || { [[ -r $hpc_file ]] && source "$hpc_file"; }
  done
  for hpc_module in "${hpc_modules[@]}"; do
    hpc_stage "loading module $hpc_module"
    hpc_loaded=$LOADEDMODULES
    module load "$hpc_module" || exit
    # Environment Modules 3 returns 0 whatever happens.
    [[ $LOADEDMODULES != "$hpc_loaded" || $LOADEDMODULES == *"${hpc_module%%/*}"* ]] || exit 1
  done
}

hpc_run_lines() {
  hpc_stage "$1"
  local hpc_file=$hpc_control/$1
  set -- && set -eo pipefail
  # A file that the user named for the payload's output may be its result.
  # shellcheck disable=SC1090
  if [[ $hpc_named_stdout ]]; then source "$hpc_file" >&2; else source "$hpc_file"; fi
  set +eu +o pipefail
}

# Sets hpc_runtime to the words that run a command in the container.
hpc_choose_runtime() {
  local hpc_tool hpc_path hpc_name hpc_image=$hpc_container hpc_tools=(apptainer singularity docker podman)
  local -A hpc_bound=()
  hpc_stage "starting the container"
  [[ -e $hpc_image || $hpc_image == *.sif ]] && hpc_tools=(apptainer singularity)
  for hpc_tool in "${hpc_tools[@]}" ""; do type -P "$hpc_tool" >/dev/null && break; done
  if [[ ! $hpc_tool ]]; then
    echo "None of ${hpc_tools[*]} is on this node's PATH. If one is a module, name it in modules=." >&2
    exit 127
  fi
  if [[ $hpc_tool == docker || $hpc_tool == podman ]]; then
    hpc_image=${hpc_image#docker://}
    hpc_runtime=("$hpc_tool" run --rm --init --workdir "$PWD" --entrypoint '')
    [[ $hpc_tool == docker ]] && hpc_runtime+=(--user "$UID:${GROUPS[0]}")
    if [[ $hpc_gpus && $hpc_tool == docker ]]; then
      hpc_runtime+=(--gpus "\"device=${CUDA_VISIBLE_DEVICES:-all}\"")
    elif [[ $hpc_gpus ]]; then
      hpc_runtime+=(--device nvidia.com/gpu=all)
    fi
    # By name alone, so that no value is on a command line.
    for hpc_name in "${hpc_env_names[@]}" "${!HPC_@}" OMP_NUM_THREADS; do hpc_runtime+=(--env "$hpc_name"); done
  else
    [[ -e $hpc_image || $hpc_image == *://* || $hpc_image == *.sif ]] || hpc_image=docker://$hpc_image
    hpc_runtime=("$hpc_tool" exec --pwd "$PWD" ${hpc_gpus:+--nv})
    # So they outlive --cleanenv and beat the image's own. Without NO_EVAL, a shell would read the values.
    export "${hpc_tool^^}_NO_EVAL=1"
    for hpc_name in "${hpc_env_names[@]}" "${!HPC_@}" ${OMP_NUM_THREADS:+OMP_NUM_THREADS}; do
      # Before Apptainer 1.1 and Singularity 3.10 there is no NO_EVAL, so such a value is only inherited.
      [[ ${!hpc_name} == *[\$\`\"\\]* && $("$hpc_tool" help exec) != *--no-eval* ]] && continue
      export "${hpc_tool^^}ENV_$hpc_name=${!hpc_name}"
    done
  fi
  # A link is no use inside unless its real folder is there too.
  while IFS= read -rd '' hpc_path; do
    [[ ${hpc_bound[$hpc_path]} ]] && continue
    hpc_bound[$hpc_path]=1
    if [[ ${hpc_runtime[1]} == exec && $hpc_path != *[,:\"]* ]]; then
      hpc_runtime+=(--bind "$hpc_path")
    else
      hpc_path=${hpc_path//\"/\"\"}
      hpc_runtime+=(--mount "type=bind,\"source=$hpc_path\",\"destination=$hpc_path\"")
    fi
  done < <(realpath -zes -- "${hpc_binds[@]}" 2>/dev/null; realpath -ze -- "${hpc_binds[@]}" 2>/dev/null)
  hpc_runtime+=("${hpc_container_options[@]}" "$hpc_image")
}

hpc_exec() {
  ((${#hpc_timer[@]})) || exec -- "$@" {hpc_notes}>&-
  if ((${#hpc_signal_restorer[@]})); then
    trap '' "${hpc_signals[@]}"
    # env would take a first word with "=" in it for a variable.
    [[ $1 == *=* ]] && set -- bash -c 'exec "$@"' bash "$@"
  fi
  exec "${hpc_timer[@]}" "$@"
}

hpc_launch() {
  local hpc_status hpc_runtime=()
  if ((${#hpc_inherited[@]} + ${#hpc_env_names[@]} + ${#hpc_modules[@]})) || [[ $hpc_pre_exec$hpc_post_exec ]]; then
    hpc_restore_environment
  fi
  [[ $hpc_pre_exec$hpc_post_exec ]] && hpc_forget_functions
  if ((${#hpc_env_names[@]})); then
    hpc_stage "reading env"
    # shellcheck disable=SC1091
    source "$hpc_control/env" || exit
  fi
  ((${#hpc_modules[@]})) && hpc_load_modules
  if [[ $hpc_pre_exec ]]; then hpc_run_lines pre_exec; fi
  [[ $hpc_container ]] && hpc_choose_runtime
  set -- "${hpc_launcher[@]}" "${hpc_runtime[@]}" "$@"
  hpc_stage payload
  [[ $hpc_post_exec ]] || hpc_exec "$@"

  trap : "${hpc_signals[@]}"
  (hpc_exec "$@")
  hpc_status=$?
  ((hpc_status == 0)) || exit "$hpc_status"
  trap - "${hpc_signals[@]}"
  hpc_run_lines post_exec
}
