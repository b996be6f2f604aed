# shellcheck shell=bash disable=SC2016,SC2154
# Runs the script that comes next on standard input in a clean bash, then reports its status.
# bootstrap.py sets hpc_token, hpc_login and hpc_loader.

set +aefuvxC
export -n SHELLOPTS BASHOPTS

# Valid in csh and zsh too. A fresh bash prints only what a child of the login shell would inherit.
hpc_ask='exec "$HPC_BASH" --norc -c "$HPC_REPORT"'
hpc_report='printf "\0%s\0" '$hpc_token'; export -p; declare -fx; umask -p;
    for limit in c d f l m n s t u v; do printf "ulimit -S -$limit "; ulimit -S -$limit; done; printf "\0"'

# Profiles run apart from the script, so what they read, print, define or leave running cannot reach it.
# The question is on their input as well, for csh and for a profile that execs another shell.
hpc_read_login() {
    local said='' part=''
    while IFS= read -r -d '' part; do
        [[ $part == "$hpc_token" ]] && IFS= read -r -d '' hpc_settings && return
        said+=$part
    done < <(
        exec 2>&1 </dev/null
        export HPC_BASH=$BASH HPC_REPORT=${hpc_report//$'\n'/}
        { printf '\n%.0s' {1..32}; printf '%s\n' "$hpc_ask"; } | "$@"
    )
    printf '%s\nThe login profile of %s ended the shell.\n' "$said$part" "$1" >&2
    exit 1
}

# Debian's /etc/profile resets PATH.
hpc_append_to_path() {
    local folder rest=$1:
    while [[ $rest ]]; do
        folder=${rest%%:*} rest=${rest#*:}
        [[ -z $folder || :$PATH: == *:"$folder":* ]] || PATH+=:$folder
    done
}

if [[ $hpc_login ]]; then
    for hpc_shell in "$BASH" "$SHELL"; do
        [[ -x $hpc_shell ]] || continue
        case $hpc_shell in
            *csh) hpc_read_login "$hpc_shell" -l ;;
            *zsh) hpc_read_login "$hpc_shell" -l -c "$hpc_ask" ;;
            *)
                [[ $hpc_settings ]] && continue
                hpc_read_login "$BASH" -l -c "$hpc_ask"
                ;;
        esac
        hpc_path=$PATH
        shopt -s extglob # Exported functions may use it.
        eval "$hpc_settings" 2>/dev/null
        hpc_append_to_path "$hpc_path"
    done
    unset HPC_BASH HPC_REPORT
    export -n SHELLOPTS BASHOPTS
fi

# An exported function that stands in for a basic command, such as rm -i, is an alias by another name.
unset -f cd pwd echo printf read ls cat cp mv rm ln mkdir grep tar
cd 2>/dev/null || cd / || exit

# BASH_ENV is a profile too. It is kept for the script's children.
if [[ $BASH_ENV ]]; then
    printf -v hpc_loader 'export BASH_ENV=%q; %s' "$BASH_ENV" "$hpc_loader"
    unset BASH_ENV
fi

# This shell's own "Killed" notice is not the script's output.
{ "$BASH" --norc -c "$hpc_loader" bash 2>&3 3>&-; } 3>&2 2>/dev/null
printf '%s:%d\n' "$hpc_token" "$?" >&2
