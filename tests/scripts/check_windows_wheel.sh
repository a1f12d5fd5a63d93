#!/usr/bin/env bash
# check_windows_wheel.sh PYTHON.EXE WHEEL [PYTEST OPTION]...
# Installs the wheel into a new environment under Wine, and runs tests/windows with a small disk and
# MinIO over TLS. run_wine_wheel starts it through isolated.sh, so the mount and the servers end
# with it.
set -euo pipefail
tests=$PWD/tests/windows
work=$(mktemp -d -p "$WINEPREFIX")
cd "$work"

mkdir -p disk certificates buckets/checkpoints
mount -t tmpfs -o size=$((4 * 1024 * 1024 + 12288)) none disk # it fills in the middle of a write
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 \
  -keyout certificates/private.key -out certificates/public.crt 2>/dev/null
env -i "HOME=$work" "PATH=$PATH" MINIO_ROOT_USER=windows MINIO_ROOT_PASSWORD=windows-secret \
  MINIO_UPDATE=off MINIO_BROWSER=off \
  minio server --quiet --address 127.0.0.1:9000 --certs-dir certificates buckets >minio.log 2>&1 &

# Python cannot use every kind of stream that Wine inherits, but it can use a pipe.
run() { timeout 1800 "$DSCHECKPOINT_WINE" "$@" </dev/null 2>&1 | cat; }

# Wine 8 checks no certificate by itself, and rejects the call with which libcurl would check one
# against a CA file. So the tests can show that TLS works, but not that it refuses anything.
unset PYTHONPATH REQUESTS_CA_BUNDLE "${!SSL_CERT_@}" "${!AWS_@}" "${!PIP_@}"
export AWS_EC2_METADATA_DISABLED=true DSCHECKPOINT_TEST_FOLDER=Z:$work
wineserver --persistent
"$DSCHECKPOINT_WINE" wineboot &>/dev/null </dev/null # Wine's services must not inherit the pipe
environment='my 环境'
run "$1" -m venv --without-pip --system-site-packages "$environment"
run "$environment/Scripts/python.exe" -m pip install --quiet --no-index --no-compile "Z:$2"
run "$environment/Scripts/python.exe" -m pytest -q -p no:cacheprovider --basetemp temporary \
  --confcutdir "Z:$tests" "Z:$tests" "${@:3}"
wineserver --kill
