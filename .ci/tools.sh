# Sourced by .ci/run: installs the servers, clients and validators that the tests use into .tools, and puts them on PATH.
# It needs micromamba, npm and Debian's apt, and root for the packages that cannot simply be unpacked.
tools="$PWD/.tools"
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
mkdir -p "$tools"
export PATH="$tools/minio/bin:$tools/node_modules/.bin:$tools/prometheus/usr/bin:$PATH"
export PATH="$PATH:$tools/clients/bin" # last, since the aws CLI brings a Python of its own

[ -x "$tools/minio/bin/minio" ] || micromamba create -y -q -p "$tools/minio" -c conda-forge minio-server
# DuckDB loads only an httpfs of its very release.
[ -x "$tools/clients/bin/duckdb" ] || micromamba create -y -q -p "$tools/clients" -c conda-forge \
    awscli rclone s5cmd duckdb-cli=1.5.1 duckdb-extension-httpfs=1.5.1
# s3fs needs another botocore than the tests have, so `with-s3fs COMMAND` adds both for one command.
if [ ! -x "$tools/clients/bin/with-s3fs" ]; then
    python3 -m pip install -q --upgrade --no-deps --target "$tools/clients/s3fs" \
        s3fs==2026.9.0 aiobotocore==3.10.0 botocore==1.43.117 aioitertools==0.13.0 wrapt==2.5.2
    printf '#!/bin/sh\nPYTHONPATH="%s${PYTHONPATH:+:$PYTHONPATH}" exec "$@"\n' "$tools/clients/s3fs" >"$tools/clients/bin/with-s3fs"
    chmod +x "$tools/clients/bin/with-s3fs"
fi
command -v azurite-blob >/dev/null ||
    npm install --prefix "$tools" --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.35.0
if ! { command -v chromium && command -v systemd-analyze && command -v promtool && command -v fusermount3; } >/dev/null; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        chromium fonts-dejavu-core fuse3 systemd >/dev/null
    # Unpacked, since installing it would start a Prometheus server.
    mkdir -p "$tools/prometheus"
    (cd "$tools/prometheus" && apt-get download -qq prometheus && dpkg-deb -x prometheus_*.deb . && rm prometheus_*.deb)
fi
