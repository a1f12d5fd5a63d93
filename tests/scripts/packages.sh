# shellcheck shell=bash
# Installs Debian or Ubuntu packages. Sourced by the quickstart, the test runner and the linters.

# shellcheck disable=SC2034 # used by the scripts that source this one
build_packages=(g++ cmake ninja-build liburing-dev libzstd-dev libxxhash-dev libcli11-dev
  libfmt-dev nlohmann-json3-dev libisal-dev zlib1g-dev libcurl4-openssl-dev libexpat1-dev
  libssl-dev)
# shellcheck disable=SC2034
python_packages=(python3 python3-dev python3-venv ca-certificates)

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    echo "Neither root nor sudo is available. Run this as root, then try again: $*" >&2
    return 1
  fi
}

# Installs those of the named packages that are missing. With none missing it needs no privilege
# and no network.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Assuming that the equivalents are installed: $*" >&2
    return
  fi
  local package missing=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}"
  # CI's builds install side by side, and apt does not wait for its own lock.
  as_root flock /var/lib/apt apt-get update -qq || echo "Some package lists could not be updated" >&2
  as_root flock /var/lib/apt env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}
