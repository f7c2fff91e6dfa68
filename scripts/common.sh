# What the scripts share. Sourcing it moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { printf '== %s\n' "$*" >&2; }

# stage NAME COMMAND... runs the command, and says how long it took.
stage() {
  local start=$SECONDS
  say "$1"
  "${@:2}"
  local status=$? # a failure gets here only where the caller tests for it
  say "$1 took $((SECONDS - start))s"
  return $status
}

# Installs those of the named Debian packages that are missing.
apt_install() {
  local package missing=() as_root=()
  if ! command -v dpkg-query >/dev/null; then
    say "this is not Debian, so install the equivalents of these yourself: $*"
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -q
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -q -y --no-install-recommends "${missing[@]}"
}

# pip_install FOLDER REQUIREMENTS [OPTION...] installs with build/venv's pip. A copy of the file in
# FOLDER records that it is done.
pip_install() {
  local stamp="$1/installed-${2//\//-}"
  cmp -s "$2" "$stamp" && return
  say "installing $2"
  build/venv/bin/python -m pip install -q -r "${@:2}"
  cp "$2" "$stamp"
}
