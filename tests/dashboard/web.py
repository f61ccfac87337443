"""Asking a daemon's HTTP side."""

import http.client
import json
import socket
import time
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tiercache._protocol import messages, replies


def url_of(node):
    node.connect().list("s3://data/nothing/")
    return node.status()["dashboard_url"]


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def dial(url):
    return socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), timeout=60)


def state(url):
    return json.loads(get(url, "/state.json").text)


def scrape(url):
    """Each sample's value, by its name and then its labels' values in the labels' alphabetical order."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(get(url, "/metrics").text)
        for sample in family.samples
    }


def eventually(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def report_waits(node, job, seconds, **waits):
    """Say what a loader would, with figures that a test can check."""

    def tell(channel):
        channel.send(messages.Waited(seconds, waits))
        channel.call(messages.GetStatus(), replies.Status)

    node.connect(job=job).client.connector.run(tell)
