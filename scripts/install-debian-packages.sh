#!/usr/bin/env bash
# Install what is missing of the packages named as arguments, or else of debian-packages.txt.
# Without the right to, name them and succeed: the tests report what they skip.
set -euo pipefail

wanted=("$@")
((${#wanted[@]})) || mapfile -t wanted < <(grep '^[a-z]' "$(dirname "$0")/debian-packages.txt")

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian. Tests are skipped where they miss your system's counterpart of: ${wanted[*]}"
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
    missing+=("$package")
done
((${#missing[@]})) || exit 0

if ((EUID != 0)); then
  sudo -n true 2>/dev/null && exec sudo -n "$0" "${missing[@]}"
  echo "Some checks cannot run until root installs: apt-get install ${missing[*]}"
  exit 0
fi

# Debian starts a daemon as it installs it, unless this file refuses. The tests start their own.
policy=/usr/sbin/policy-rc.d
[[ ! -e $policy ]] || mv "$policy" "$policy.saved"
trap 'rm -f "$policy"; [[ ! -e $policy.saved ]] || mv "$policy.saved" "$policy"' EXIT
printf '#!/bin/sh\nexit 101\n' >"$policy"
chmod 755 "$policy"

enabled_services() { find /etc/systemd/system -path '*.wants/*' -printf '%f\n' 2>/dev/null | sort -u || true; }
enabled_before=$(enabled_services)

echo "Installing ${missing[*]}"
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
# Slim images leave out /usr/share/doc, where bowtie2 keeps its example reads.
apt-get install -qq --no-install-recommends -o Dpkg::Use-Pty=0 \
  -o Dpkg::Options::='--path-include=/usr/share/doc/bowtie2*' "${missing[@]}" >/dev/null

# Nor should the next boot start them.
if command -v systemctl >/dev/null; then
  comm -13 <(echo "$enabled_before") <(enabled_services) |
    { grep -E '^(mariadb|munge|postgresql|slurm.*|ssh)\.(service|socket)$' || true; } |
    xargs -r systemctl --quiet disable
fi
