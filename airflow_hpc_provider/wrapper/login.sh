# shellcheck shell=bash disable=SC2154
# File requests on the login node. Replies are separated by NUL, and "-" stands for something missing.

read_texts() {
  local LC_ALL=C path text
  for path; do
    if [[ -f $path ]] && { IFS= read -rd '' text || [[ -r $path ]]; } 2>/dev/null <"$path"; then
      printf '+%s\0' "$text"
    else
      printf -- '-\0'
    fi
  done
}

# Takes path, offset, limit and from-end for each span. Replies with its start and its bytes in base64.
read_spans() {
  local start size
  while (($#)); do
    start=$2
    if [[ $4 ]] && size=$(stat -Lc %s -- "$1" 2>/dev/null) && ((size - $3 > start)); then start=$((size - $3)); fi
    printf '%d ' "$start"
    # Opening the file, unlike testing its size, makes NFS look again.
    if [[ -f $1 ]] && read -rd '' -n 1 _ <"$1"; then
      dd "if=$1" iflag=skip_bytes,count_bytes bs=64K "skip=$start" "count=$3" status=none | base64 -w0
    fi
    printf '\0'
    shift 4
  done 2>/dev/null
}

write_texts() {
  local folder
  while (($#)); do
    folder=${1%/*}
    [[ -d $folder || $folder/ == */.hpc/* ]] || (umask 077 && mkdir -p -- "$folder") || return
    if [[ ! $2 ]]; then
      : >"$1" || return
    elif ! { printf %s "$2" >"$1.$BASHPID" && mv -f -- "$1.$BASHPID" "$1"; }; then
      rm -f -- "$1.$BASHPID"
      return 1
    fi
    shift 2
  done
}

list_folders() {
  local LC_ALL=C IFS=/ path names
  shopt -s nullglob dotglob
  for path; do
    if cd -- "$path" 2>/dev/null; then
      names=(*)
      printf '+%s\0' "${names[*]}"
    else
      printf -- '-\0'
    fi
  done
}

# Takes a pattern and its flags for each. An empty name ends each one's matches.
match_patterns() {
  local position words=("$@")
  for ((position = 0; position < ${#words[@]}; position += 2)); do
    match "${words[position]}" "${words[position + 1]}"
    # NFS may remember that a file was missing until its folder is listed.
    if ((${#matches[@]} == 0)) && compgen -G "${words[position]%/*}/*" >/dev/null; then
      match "${words[position]}" "${words[position + 1]}"
    fi
    printf '%s\0' "${matches[@]}" ''
  done
}

# One stat and one realpath, which shows a link that now leads elsewhere, serve all the files.
fingerprints() {
  local path files=() facts=() places=() next=0
  set -o pipefail
  for path; do [[ -f $path ]] && files+=("$path"); done
  if ((${#files[@]})); then
    mapfile -t facts < <(TZ=UTC stat -Lc '%s %y' -- "${files[@]}")
    mapfile -t places < <(realpath -z -- "${files[@]}" | tr '\n\0' '?\n')
  fi
  ((${#facts[@]} == ${#files[@]})) || return
  for path; do
    if [[ $path == "${files[next]}" ]]; then
      printf '+%s %s\0' "${facts[next]}" "${places[next++]}"
    elif [[ -d $path ]] &&
      path=$(find -L "$path" -name .hpc -prune -o -type f -printf '%P %s %T@\0' | LC_ALL=C sort -z | sha256sum); then
      printf '+%s\0' "${path%% *}"
    else
      printf -- '-\0'
    fi
  done
}

remove_paths() { printf '%s\0' "$@" | xargs -0 rm -rf --; }

remove_empty() { rmdir -- "$@" 2>/dev/null || true; }

are_links() {
  local path
  for path; do
    [[ -L $path ]] && printf 1
    printf '\0'
  done
}

# Unpacks the archive on stdin. $1 is a folder that nobody reads yet. Each further pair is a hidden folder
# and the folder beside it into which its entries are renamed, once the whole archive has arrived.
receive_files() {
  local fresh=$1 position entry new
  # Not local, since the trap runs after this function has returned.
  pairs=("${@:2}")
  shopt -s nullglob dotglob
  # shellcheck disable=SC2317
  remove_hidden() { for ((position = 0; position < ${#pairs[@]}; position += 2)); do rm -rf -- "${pairs[position]}"; done; }
  trap remove_hidden EXIT
  tar -xPmf - -b 256 -B --no-same-owner --no-same-permissions --no-overwrite-dir || return
  # The sender makes this file last, so an archive that was cut off between two files is not taken for whole.
  rm -- "$fresh/.hpc-received" || return
  for ((position = 0; position < ${#pairs[@]}; position += 2)); do
    new=()
    for entry in "${pairs[position]}"/*; do
      if [[ -d ${pairs[position + 1]}/${entry##*/} ]]; then
        land "$entry" "${pairs[position + 1]}/${entry##*/}" || return
      else
        new+=("$entry")
      fi
    done
    ((${#new[@]} == 0)) || printf '%s\0' "${new[@]}" | xargs -0 mv -ft "${pairs[position + 1]}" -- || return
  done
}

# Sends the names that are new in folder $1, five times a second, until stdin closes. An empty line ends
# each listing, and goes out every ten seconds in any case to show that the connection is alive.
listen() {
  local LC_ALL=C IFS=$'\n' names name listing previous=- tick
  local -A known=() present
  shopt -s nullglob
  for ((tick = 0; ; tick++)); do
    if ((tick % 18000 == 0)); then
      mkdir -p -- "$1" && find "$1" -maxdepth 1 -type f -mmin +1440 -delete
    fi 2>/dev/null
    names=("$1"/*)
    listing=${names[*]}
    if [[ $listing != "$previous" ]]; then
      present=()
      for name in "${names[@]##*/}"; do
        [[ ${known[$name]} ]] || printf '%s\n' "$name"
        present[$name]=1
      done
      known=()
      for name in "${!present[@]}"; do known[$name]=1; done
    fi
    if [[ $listing != "$previous" ]] || ((tick % 50 == 0)); then echo; fi
    previous=$listing
    read -rt 0.2 _ || (($? > 128)) || return 0
  done
}
