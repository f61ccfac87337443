"""Calls origins with no cache and no retries between, on the kind of loop that the daemon uses."""

from tiercache._base.identity import Identity
from tiercache._base.settings import load_settings
from tiercache._base.urls import split_url
from tiercache._cost.ledger import Ledger, total
from tiercache._cost.meter import Meter
from tiercache._cost.prices import Prices
from tiercache._cost.usage import Account
from tiercache._origins.registry import Stores


class Direct:
    """It acts as the environment is at each call."""

    def __init__(self, runner, opened):
        self.run, self._opened = runner.run, opened
        self.meter = Meter(Ledger(), Prices(None, "same-region"), Account("job", "", ""))

    @property
    def stores(self):
        identity = Identity.of_this_process(load_settings())
        return self._opened.setdefault(identity.key, Stores(identity))

    @property
    def requests(self):
        return self.meter.tally.head, self.meter.tally.get, self.meter.tally.list

    def origin(self, url):
        return self.run(self.stores.origin(split_url(url)[0]))

    def stat(self, url):
        return self.run(self.origin(url).stat(split_url(url)[1], self.meter))

    def read(self, info, offset=0, length=None, into=None):
        """Reads into two buffers, as a range that spans segments does."""
        info = self.stat(info) if isinstance(info, str) else info
        buffer = memoryview(into or bytearray(info.size - offset if length is None else length))
        views = [view for view in (buffer[: len(buffer) // 3], buffer[len(buffer) // 3 :]) if view]
        self.run(self.origin(info.url).read(info, offset, views, self.meter))
        return bytes(buffer)

    def list(self, prefix, after=None):
        found, token = [], None
        while True:
            page = self.run(self.origin(prefix).list_page(split_url(prefix)[1], after, token, self.meter))
            found += page.objects
            if not (token := page.token):
                return found

    def write(self, url, data):
        self.run(self.origin(url).write(split_url(url)[1], data, self.meter))


def spent(node, job):
    """A job's part of a node's ledger."""
    return total(entry for entry in node.client().ledger() if entry[1].job == job)
