"""Which ranges are asked of a peer before the store, and what that peer is told."""

import itertools

import numpy as np

from tiercache._base.ranges import Ranges
from tiercache._cost.ledger import WHOLE_DAY
from tiercache._engine.context import ObjectSource
from tiercache._origins.base import Origin
from tiercache._peers import messages
from tiercache._peers.fleet import Fleet
from tiercache._peers.peer import Peer
from tiercache._peers.placement import cut_at_blocks


def owners(fleet: Fleet, source: ObjectSource, gets: Ranges) -> list[Peer | None]:
    """Return the peer to ask for each range, or None where this node fetches it.

    Peers are asked only for buckets whose URLs choose no endpoint, so never for local files or web addresses.
    """
    found: list[Peer | None] = []
    for origin, rows in itertools.groupby(map(source.origin, gets.rows.tolist())):
        some = gets[len(found) : len(found) + len(list(rows))]
        if source.caller.stores.serves_peers(origin.root):
            store = fleet.keys.store_id(origin.endpoint, origin.root)
            found += fleet.owners(store, source.digests(some.rows), some.offsets)
        else:
            found += [None] * len(some)
    return found


def by_owner(fleet: Fleet, source: ObjectSource, ranges: Ranges) -> Ranges:
    """Cut ranges so that each has one owner. This node's come first, since other nodes may be waiting for them."""
    if not (len(ranges) and source.caller.stores.serves_peers(source.origin(int(ranges.rows[0])).root)):
        return ranges
    ranges = cut_at_blocks(ranges)
    return ranges[np.argsort([owner is not None for owner in owners(fleet, source, ranges)], kind="stable")]


def request(fleet: Fleet, source: ObjectSource, origin: Origin, purpose: str) -> messages.Read:
    """Return a read with no ranges yet. The owner charges what it fetches to the same job, under the same caps."""
    meter, tenant = source.caller.meter, source.tenant
    caps = {cap.scope.name == WHOLE_DAY: cap.usd for cap in meter.caps}
    return messages.Read(
        number=0,
        store=fleet.keys.store_id(origin.endpoint, origin.root),
        ranges=[],
        dataset=tenant.name,
        dataset_bytes=tenant.size_bytes,
        job=meter.account.job,
        purpose=purpose,
        job_cap_usd=caps.get(False),
        day_cap_usd=caps.get(True),
        is_for_guest=source.caller.stores.is_guests,
    )
