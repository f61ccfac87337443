#!/bin/bash
# Usage: with-tiercache.sh COMMAND...
# Runs the command beside a daemon, then stops the daemon, which flushes and logs the ledger's totals.
# It exits as the command does. Run it once on each node.
set -euo pipefail
: "${TIERCACHE_DIR:?set it to a directory on a local disk}"
export TIERCACHE_AUTOSTART=false

tiercache serve &
daemon=$!
trap 'kill -TERM "$daemon" 2>/dev/null || true; wait "$daemon" || true' EXIT

until tiercache status >/dev/null 2>&1; do
    if ! kill -0 "$daemon" 2>/dev/null; then
        echo "with-tiercache.sh: the daemon did not start, so each process reads from the store" >&2
        break
    fi
    sleep 0.2
done

"$@"
