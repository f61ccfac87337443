"""A Ray cluster on this machine whose nodes each have a cache of their own, for benchmarks and tests."""

import contextlib
import http.server
import os
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock


class _Sink(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _on_loopback():
    """By default Ray aims at a public address to find its own, probes clouds' metadata servers and reports usage."""
    if constants := sys.modules.get("ray._private.ray_constants"):
        assert not constants.ENABLE_RAY_CLUSTER, "Ray reads these variables when it is imported, and that was earlier"
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        http.server.HTTPServer(("127.0.0.1", 0), _Sink) as sink,
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}/",
            "RAY_TMPDIR": home,
            # On a loaded machine Ray's processes are slow to start, and slow to answer.
            "RAY_agent_register_timeout_ms": "300000",
            "RAY_worker_register_timeout_seconds": "300",
            "RAY_gcs_server_port_wait_time_s": "300",
            "RAY_gcs_server_request_timeout_seconds": "300",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_health_check_failure_threshold": "100",
            "RAY_memory_monitor_refresh_ms": "0",  # or others' use of the machine's memory gets its workers killed
            "HOME": home,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
        }
        try:
            with mock.patch.dict(os.environ, variables):
                yield
        finally:
            sink.shutdown()


@contextlib.contextmanager
def ray_cluster(nodes, store_bytes=128 << 20):
    """A Ray node of one CPU for each `Node`, with this process as the driver. Gives Ray's IDs for them."""
    with _on_loopback():
        import ray.cluster_utils
        import ray.data

        cluster, ids = ray.cluster_utils.Cluster(), []
        options = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
        try:
            for node in nodes:
                with mock.patch.dict(os.environ, node.environment()):
                    ids.append(cluster.add_node(num_cpus=1, object_store_memory=store_bytes, **options).node_id)
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1", logging_level="warning")
            ray.data.DataContext.get_current().enable_progress_bars = False
            yield ids
        finally:
            ray.shutdown()
            cluster.shutdown()
