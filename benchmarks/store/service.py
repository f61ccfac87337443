"""What the store answers under its configured faults, and its log. Does no I/O."""

import random
import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.store.directory import Sessions, is_directory
from benchmarks.store.invented import InventedBucket
from benchmarks.store.orders import ORDERS
from tiercache._cli.demo.store import Bucket, Call, DemoObject, Reply, Service, failure

_CREDENTIAL = re.compile(r"Credential=([^/]*)/[^/]*/([^/]*)/")


@dataclass(frozen=True, slots=True)
class Config:
    latency_seconds: float = 0  # until the first byte
    bytes_per_second: float = 0  # for each connection; 0 is no limit
    error_share: float = 0  # of all requests: `error`
    error: tuple[int, str] = (503, "SlowDown")
    retry_after: str | None = None  # the header that comes with `error`
    error_prefix: str = ""  # only URLs that start with this get `error`
    max_requests: int = 0  # a request gets `error` while so many others wait for their first byte; 0 is no limit
    cut_share: float = 0  # of successful GETs and listings: half the body, then a close
    stall_share: float = 0  # of all requests: `stall_seconds` more until the first byte
    stall_seconds: float = 2
    ignore_range: bool = False
    page_size: int = 1000
    empty_pages: bool = False  # every other page, from the first, is empty yet truncated
    order: str | None = None  # of listings: one of `ORDERS`, or None for Amazon's byte order
    server: str | None = None  # a listing's Server header; by default AmazonS3 if they are in byte order, or else none
    down: bool = False  # a request ends its connection, unanswered
    denied: Sequence[str] = ()  # URL prefixes that get 403
    allowed_keys: Sequence[str] | None = None  # the only access key ids accepted
    region: str | None = None  # the only region that requests may be signed for
    requester_pays: bool = False
    session_seconds: float = 300  # how long the sessions of directory buckets, named like a--usw2-az1--x-s3, last
    seed: int = 0  # naming it restarts the sequence of faults


class Request(NamedTuple):
    """A logged request."""

    operation: str  # "get", "head", "list", "put", "delete", or "session" for CreateSession
    url: str  # of the object, or of the prefix listed
    offset: int  # of the bytes that a GET selects, even if a fault then withholds them
    length: int  # likewise; for a PUT, the size of its body
    status: int  # 0 if dropped unanswered
    sent_bytes: int  # of the object, written to the socket so far
    user_agent: str
    access_key: str  # empty if unsigned
    at: float  # of arrival, by `time.monotonic()`, which all of a machine's processes share


class Log:
    """Requests in order of arrival. Holds no containers but plain tuples, which the collector skips."""

    def __init__(self) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.sent_bytes: list[int] = []
        self.totals = {"get": 0, "head": 0, "list": 0, "bytes": 0}

    def add(self, call: Call, url: str, offset: int, length: int, status: int, access_key: str) -> int:
        agent = call.headers.get(b"user-agent", b"").decode(errors="replace")
        self.rows.append((call.operation, url, offset, length, status, agent, access_key, time.monotonic()))
        self.sent_bytes.append(0)
        if call.operation in self.totals:
            self.totals[call.operation] += 1
        return len(self.rows) - 1

    def count(self, row: int, sent_bytes: int) -> None:
        self.sent_bytes[row] += sent_bytes
        self.totals["bytes"] += sent_bytes


class Plan(NamedTuple):
    """How to deliver a reply."""

    reply: Reply
    body_bytes: int  # how much of its body to send
    delay_seconds: float
    cut: bool
    log: Log | None  # where to count the body, if that is an object's
    row: int


class FaultyService(Service):
    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.config, self._random = Config(), random.Random(0)
        self._sessions = Sessions()
        self._serving_until: list[float] = []
        self._reordered: tuple[object, list[str]] = None, []
        self.clear_log()

    def configure(self, changes: dict[str, Any]) -> None:
        self.config = replace(self.config, **changes)
        if "seed" in changes:
            self._random.seed(self.config.seed)

    def clear_log(self) -> None:
        self._log = Log()  # replies under way go on counting in the old one

    def log(self) -> list[tuple[Any, ...]]:
        log = self._log
        return [(*row[:5], sent, *row[5:]) for row, sent in zip(log.rows, log.sent_bytes, strict=True)]

    def totals(self) -> dict[str, int]:
        return self._log.totals

    def put(self, objects: list[tuple[str, str, DemoObject]]) -> None:
        for bucket, key, stored in objects:
            express = stored._replace(storage_class="EXPRESS_ONEZONE") if is_directory(bucket) else None
            self.bucket(bucket).put(key, express or stored)

    def make_bucket(self, name: str) -> None:
        self.bucket(name)

    def invent(self, name: str, count: int) -> None:
        self.buckets[name] = InventedBucket(count)

    def delete(self, bucket: str, key: str) -> None:
        if bucket in self.buckets:
            self.buckets[bucket].delete(key)

    def page_size(self, page_number: int) -> int:
        return 0 if self.config.empty_pages and page_number % 2 == 0 else self.config.page_size

    def page(self, bucket: Bucket, call: Call, first: str, limit: int) -> tuple[list[str], list[str], str]:
        name = "none" if is_directory(call.bucket) else self.config.order
        if name is None:
            return super().page(bucket, call, first, limit)
        order, prefix, after = ORDERS[name], call.query.get("prefix", ""), call.query.get("start-after")
        listing = call.bucket, prefix, order, len(bucket.objects)
        if self._reordered[0] != listing or not (first or after):
            self._reordered = listing, sorted((key for key in bucket.objects if key.startswith(prefix)), key=order)
        keys, at = self._reordered[1], 0
        if first or after:
            at = bisect_left(keys, order(first), key=order) if first else bisect_right(keys, order(after), key=order)
        return keys[at : at + limit], [], "".join(keys[at + limit : at + limit + 1])

    def answer(self, call: Call) -> Reply:
        if call.operation == "session" and is_directory(call.bucket) and call.bucket in self.buckets:
            return self._sessions.create(call.bucket, self.config.session_seconds)
        return super().answer(call)

    def plan(self, call: Call) -> Plan | None:
        """Carries out and logs a request. None means that it goes unanswered."""
        if "session" in call.query:
            call = call._replace(operation="session")
        config, operation = self.config, call.operation
        url = f"s3://{call.bucket}/{call.query.get('prefix', '') if operation == 'list' else call.key}"
        credential = _CREDENTIAL.search(call.headers.get(b"authorization", b"").decode(errors="replace"))
        access_key, region = credential.groups() if credential else ("", "")
        if config.ignore_range:
            call.headers.pop(b"range", None)
        refusal = self._refusal(call, url, access_key, region)
        offset, length = 0, len(call.body)
        if operation == "get":
            reply = self.answer(call)  # harmless even if refused, and tells the log what was asked for
            if reply.status < 300:
                offset, length = reply.offset, reply.length
            reply = refusal or reply
        else:
            reply = refusal or self.answer(call)
        if operation == "list" and (server := config.server or (None if config.order else "AmazonS3")):
            reply.headers += f"Server: {server}\r\n"
        if config.region and not call.key:  # only requests to the bucket itself are told its region in a header
            reply.headers += f"x-amz-bucket-region: {config.region}\r\n"
        row = self._log.add(call, url, offset, length, 0 if config.down else reply.status, access_key)
        if config.down:
            return None
        body_bytes = 0 if operation == "head" else reply.length
        cut = reply.status < 300 and body_bytes > 0 and self._strikes(config.cut_share)
        delay_seconds = config.latency_seconds + config.stall_seconds * self._strikes(config.stall_share)
        log = self._log if operation == "get" and reply.status < 300 else None
        return Plan(reply, body_bytes // 2 if cut else body_bytes, delay_seconds, cut, log, row)

    def _strikes(self, share: float) -> bool:
        return share > 0 and self._random.random() < share

    def _is_full(self) -> bool:
        """Whether `max_requests` are being served. If not, this request is from now on."""
        if not self.config.max_requests:
            return False
        now = time.monotonic()
        self._serving_until = [until for until in self._serving_until if until > now]
        if len(self._serving_until) >= self.config.max_requests:
            return True
        self._serving_until.append(now + self.config.latency_seconds)
        return False

    def _refusal(self, call: Call, url: str, access_key: str, region: str) -> Reply | None:
        config = self.config
        is_exposed = url.startswith(config.error_prefix)
        if config.down or (is_exposed and (self._strikes(config.error_share) or self._is_full())):
            header = f"Retry-After: {config.retry_after}\r\n" if config.retry_after else ""
            return failure(*config.error, "Please reduce your request rate.", header)
        if config.region and region and region != config.region:
            field = f"<Region>{config.region}</Region>"  # a HEAD gets no body, so it is left with a bare 400
            return failure(400, "AuthorizationHeaderMalformed", "The bucket is in another region", "", field)
        if is_directory(call.bucket) and (refusal := self._sessions.refusal(call, access_key)):
            return refusal
        if config.allowed_keys is not None and access_key not in config.allowed_keys:
            return failure(403, "InvalidAccessKeyId", "The access key id does not exist in our records.")
        unpaid = config.requester_pays and call.headers.get(b"x-amz-request-payer") != b"requester"
        if unpaid or url.startswith(tuple(config.denied)):
            return failure(403, "AccessDenied", "Access Denied")
        return None
