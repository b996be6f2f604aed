# shellcheck shell=bash disable=SC2154,SC2034,SC2004
# Staging on the node. A function that fails sets problem, and returns 1.

# Links or copies $2 to $3, which appears whole or not at all. A move is a copy here: its source is
# deleted only once the task has succeeded.
place() {
  local action=$1 source=$2 target=$3 partial=${3%/*}/.hpc-partial.$token.$unit
  [[ -d ${target%/*}/ ]] || mkdir -p -- "${target%/*}" || return
  if [[ $action == move* && $source != "$target" && $source -ef $target && ${source%/*}/ -ef ${target%/*}/ &&
    ${source##*/} == "${target##*/}" ]]; then
    echo "they are one file under two names, so deleting the source would lose it" >&2
    return 1
  fi
  if [[ $source -ef $target && ($action == link || ! -L $target) ]]; then return; fi
  if [[ $action == link ]]; then
    [[ -L $target ]] && rm -f -- "$target"
    # Another element may be making the same link.
    ln -sT -- "$source" "$target" || [[ $source -ef $target ]]
    return
  fi
  if [[ -d $target && ! -L $target && ! -d $source ]]; then
    echo "it is a folder; end the target with / to put the file inside it" >&2
    return 1
  fi
  discard "$partial" || return
  if [[ $action == mirror ]]; then
    cp -RsT -- "$source" "$partial"
  elif ! { [[ $action == move-out ]] && cp -alLT -- "$source" "$partial" 2>/dev/null; }; then
    # The target may be kept after the source is gone, so links are followed.
    discard "$partial" && cp "${copy_options[@]}" -LT -- "$source" "$partial"
  fi && discard "$partial/.hpc" && land "$partial" "$target" && return
  discard "$partial"
  return 1
}

# A copy of a read-only folder is read-only too.
discard() {
  [[ -e $1 ]] || return 0
  rm -rf -- "$1" 2>/dev/null || { chmod -R u+w -- "$1" && rm -rf -- "$1"; }
}

try_place() {
  local complaint
  complaint=$(place "$@" 2>&1) && return
  problem="could not ${1%-out} $2 to $3: ${complaint%%$'\n'*}"
  return 1
}

# Files that keep their names and go to new places in one folder are queued, and placed by one command.
queue_place() {
  if [[ $1 != "$queued_action" || ${3%/*} != "$queued_folder" ]] || ((${#queued[@]} == 500)); then
    place_queued || return
  fi
  if [[ ${2##*/} != "${3##*/}" || -e $3 || -L $3 || ($1 != link && -d $2) ]]; then
    try_place "$@"
  else
    queued_action=$1 queued_folder=${3%/*} queued+=("$2")
  fi
}

place_together() {
  local partial=$queued_folder/.hpc-partial.$token.$unit copy=("${copy_options[@]}") status
  [[ -d $queued_folder/ ]] || mkdir -p -- "$queued_folder" || return
  [[ $queued_action == link ]] && { ln -s -- "$@" "$queued_folder/"; return; }
  [[ $queued_action == move-out ]] && copy=(-al)
  mkdir -- "$partial" && cp "${copy[@]}" -L -- "$@" "$partial/" && set -- "${@##*/}" &&
    (cd -- "$partial" && mv -f -- "$@" ../)
  status=$?
  rm -rf -- "$partial"
  return "$status"
} 2>/dev/null

# If that one command fails, they go one by one, which tells which file is at fault.
place_queued() {
  local sources=("${queued[@]}") source
  queued=()
  ((${#sources[@]} > 1)) && place_together "${sources[@]}" && return
  for source in "${sources[@]}"; do
    try_place "$queued_action" "$source" "$queued_folder/${source##*/}" || return
  done
}

# NFS may remember that a file was missing until its folder is listed.
await_file() {
  local deadline=$((SECONDS + file_delay))
  until [[ -e $1 ]]; do
    ls -- "${1%/*}" &>/dev/null
    [[ -e $1 ]] && return
    ((SECONDS < deadline)) && [[ ! $signal ]] || return 1
    sleep 1
  done
}

# inputs holds triples: action, source, target. Relative paths are in the folder that the payload runs in.
stage_in() {
  local position action source target
  staged=() untouched=() queued=()
  for ((position = 0; position < ${#inputs[@]}; position += 3)); do
    action=${inputs[position]} source=${inputs[position + 1]} target=${inputs[position + 2]}
    [[ $source == /* ]] || source=$directory/$source
    if [[ $target != /* ]]; then
      staged[$directory/$target]=$action
      target=$run_directory/$target
    fi
    [[ $action == upload ]] && continue
    # The elements of an array share one upload of a folder, but what each writes there is its own.
    [[ $own_folders && $action == link && $source == "${hpc_control%/*}"/inputs/* && -d $source ]] && action=mirror
    # After a requeue, the payload may have changed its copy.
    [[ $requeued && -e $target ]] && continue
    await_file "$source" || { problem="input $source does not exist on node $node"; return 1; }
    queue_place "$action" "$source" "$target" || return
  done
  place_queued || return
  # A bucket dates a file by its arrival, so tell inputs from outputs here. File times are coarse.
  if [[ $always_scratch ]] && ((${#staged[@]})); then sleep 0.02 && : >"$run_directory.staged"; fi
  return 0
}

# After a retry, the task's folder still shows every element of its array.
link_carried_elements() {
  local path
  while IFS= read -rd '' path; do
    queue_place link "$path" "$base_directory/${path##*/}" || return
  done <"$hpc_control/carried"
  place_queued
}

# Before the payload, since a retry would have to run it again.
check_output_targets() {
  local position folder
  for ((position = 0; position < ${#outputs[@]}; position += 4)); do
    folder=${outputs[position + 3]}
    [[ $folder == /* ]] || continue
    [[ -d $folder ]] || folder=${folder%/*}
    while [[ $folder && ! -e $folder ]]; do folder=${folder%/*}; done
    [[ -d $folder/ && -w $folder/ ]] && continue
    problem="the job was not run, since node $node cannot write in ${folder:-/} to make ${outputs[position + 3]}"
    return 1
  done
}

# A staged input, or something in one that is older than the payload, which began after the journal's last line.
is_input() {
  local path=$1
  [[ ${staged[$path]} ]] && return
  while [[ $path == "$directory"/* ]]; do
    path=${path%/*}
    [[ ${staged[$path]} && (${untouched[$1]} || $journal -nt $1) ]] && return
  done
  return 1
}

# outputs holds quadruples: action, flags, source, target. The flags are g for a glob, o for optional and
# i for a target that is a folder to go into. With $1, a missing output is passed over.
stage_out() {
  local position action flags source target path goal found
  local -A taken=()
  for ((position = 0; position < ${#outputs[@]}; position += 4)); do
    action=${outputs[position]} flags=${outputs[position + 1]}
    source=${outputs[position + 2]} target=${outputs[position + 3]} found=
    [[ $target == /* ]] || target=$directory/$target
    match "$source" "$flags"
    if ((${#matches[@]} == 0)); then
      # Another node of this job may have written it.
      ls -- "$(dirname -- "$source")" &>/dev/null
      match "$source" "$flags"
    fi
    for path in "${matches[@]}"; do
      [[ $path == /* ]] || path=$directory/$path
      [[ $flags == *g* ]] && is_input "$path" && continue
      found=1 goal=$target
      [[ $flags == *i* ]] && goal=$target/${path##*/}
      if [[ $action != find ]]; then
        if [[ ${taken[$goal]} && ${taken[$goal]} != "$path" ]]; then
          problem="outputs ${taken[$goal]} and $path have the same target, $goal"
          return 1
        fi
        taken[$goal]=$path
        queue_place "$action" "$path" "$goal" || return
      fi
      fields+=("file=$((position / 4)):$path")
    done
    place_queued || return
    [[ $found || $flags == *o* || $1 ]] && continue
    problem="output $source was not found in $directory${matches[0]:+, apart from staged inputs}"
    problem+="; if it is optional, end its name with '?'"
    return 1
  done
}

# Makes the folder on the node's own disk, with copies of the uploads and of what an interrupted run left.
# Nothing else of the job's folder is there, since a link cannot pass for a file.
enter_scratch() {
  local name position root=$scratch_root
  [[ $other_nodes ]] && { problem="scratch is on one node's disk, and this job has several nodes"; return 1; }
  [[ $scratch == \$* ]] && { root=${scratch#\$} && root=${!root}; }
  [[ $scratch == /* ]] && root=$scratch
  [[ $root ]] || { problem="scratch is $scratch, which is not set on node $node"; return 1; }
  if ! run_directory=$(mktemp -d -- "$root/airflow-hpc.XXXXXXXX" 2>&1); then
    problem="could not make a scratch folder: $run_directory" run_directory=$directory
    return 1
  fi
  fields+=("scratch=$run_directory")
  queued=()
  for ((position = 0; position < ${#inputs[@]}; position += 3)); do
    name=${inputs[position + 2]}
    [[ ${inputs[position]} == upload && $name != /* ]] || continue
    queue_place copy "$directory/$name" "$run_directory/$name" || return
  done
  place_queued || return
  [[ $requeued && -e $hpc_control/returned.$index ]] || return 0
  while IFS= read -rd '' name; do
    [[ -L $directory/$name ]] || try_place copy "$directory/$name" "$run_directory/$name" || return
  done <"$hpc_control/returned.$index"
}

# Copies back all but the links to what is there already. Whatever the job wrote could be a result.
leave_scratch() {
  local entry home original position results complaint
  shopt -s nullglob dotglob globstar
  for entry in "$run_directory"/**; do
    home=$directory/${entry#"$run_directory"/}
    [[ -e $entry && $run_directory.staged -nt $entry ]] && untouched[$home]=1
    [[ -L $entry ]] || continue
    [[ $entry -ef $home ]] && rm -- "$entry" && continue
    [[ ${staged[$home]} ]] && continue
    # The payload has renamed one of our links, and may have put something new in the original's place.
    original=$(readlink -- "$entry")
    [[ $original == "$directory"/* ]] && rm -- "$entry" && cp "${copy_options[@]}" -T -- "$original" "$entry"
    # A link into the scratch folder would soon lead nowhere.
    [[ $original == "$run_directory"/* ]] && rm -- "$entry" && ln -s -- "$directory${original#"$run_directory"}" "$entry"
  done
  results=("$run_directory"/*)
  shopt -u nullglob dotglob globstar
  # In batches, since some images have no xargs.
  for ((position = 0; position < ${#results[@]}; position += 500)); do
    complaint=$(cp "${copy_options[@]}" -- "${results[@]:position:500}" "$directory/" 2>&1) ||
      problem="could not copy results back from scratch: $complaint"
  done
  # A script that requeues itself carries on from its files.
  if [[ $scratch && ${results[0]} ]]; then printf '%s\0' "${results[@]##*/}" >"$hpc_control/returned.$index"; fi
  remove_scratch
}

remove_scratch() {
  [[ $run_directory && $run_directory != "$directory" ]] || return 0
  cd / && chmod -R u+rwX -- "$run_directory" && rm -rf -- "$run_directory" "$run_directory.staged"
  run_directory=$directory
}
