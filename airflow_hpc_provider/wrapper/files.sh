# shellcheck shell=bash disable=SC2034
# File operations that the wrapper and the login node share.

# Sets matches to what $1 names; it is a glob if $2 holds a "g". A file with that very name comes first.
match() {
  local IFS= path
  matches=()
  if [[ -e $1 ]]; then
    matches=("$1")
  elif [[ $2 == *g* ]]; then
    shopt -s nullglob globstar
    for path in $1; do [[ -e $path ]] && matches+=("${path%/}"); done
    shopt -u nullglob globstar
  fi
  return 0
}

# Renames $1 to $2. A folder that lands on an existing one is merged into it, so that nothing there is lost.
land() {
  local entry
  if [[ ! -d $1 || ! -d $2 || -L $1 ]]; then
    mv -fT -- "$1" "$2" && return
    # Another element may have put the same folder there just now.
    [[ -d $1 && -d $2 && ! -L $1 ]] || return 1
  fi
  for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    if [[ -e $entry || -L $entry ]]; then land "$entry" "$2/${entry##*/}" || return; fi
  done
  rmdir -- "$1"
}
