# Sourced by .ci/run: installs the servers and validators that the tests use into .tools, and puts them on PATH.
# It needs micromamba, npm and Debian's apt, and root for the two packages that cannot simply be unpacked.
tools="$PWD/.tools"
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
mkdir -p "$tools"
export PATH="$tools/minio/bin:$tools/node_modules/.bin:$tools/prometheus/usr/bin:$PATH"

[ -x "$tools/minio/bin/minio" ] || micromamba create -y -q -p "$tools/minio" -c conda-forge minio-server
command -v azurite-blob >/dev/null ||
    npm install --prefix "$tools" --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.35.0
if ! { command -v chromium && command -v systemd-analyze && command -v promtool; } >/dev/null; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        chromium fonts-dejavu-core systemd >/dev/null
    # Unpacked, since installing it would start a Prometheus server.
    mkdir -p "$tools/prometheus"
    (cd "$tools/prometheus" && apt-get download -qq prometheus && dpkg-deb -x prometheus_*.deb . && rm prometheus_*.deb)
fi
