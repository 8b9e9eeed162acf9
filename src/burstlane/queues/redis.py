"""These adapters read Redis streams and lists.

Whatever has several steps is a script, so that it happens whole or not at all.
"""

import time
import uuid
from collections.abc import Sequence
from typing import Any

import redis

from burstlane.model.workload.queue_address import QueueAddress, QueueReading
from burstlane.queues.queue import TIMEOUT_S, Message, QueueError

_IDLE_POLL_S = 0.2
_NOW = "local time = redis.call('TIME'); local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"


def redis_queue(address: QueueAddress, secret: str | None) -> "_Stream | _List":
    return (_List if address.stream is None else _Stream)(address, secret)


class _RedisConnection:
    """Connects to Redis, and runs scripts that know the server's time as `now`."""

    def __init__(self, address: QueueAddress, secret: str | None) -> None:
        user, _, password = (
            secret.partition(":") if ":" in (secret := secret or "") else ("", "", secret)
        )
        self._address = address
        self._key = address.stream or address.list or ""
        self._dead = address.dead_letter or f"{self._key}:dead"
        self._visibility_ms = round(address.visibility * 1000)
        try:
            self._redis = redis.Redis.from_url(
                address.url,
                username=user or None,
                password=password or None,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                protocol=2,
            )
        except ValueError as error:
            raise QueueError(f"{address.url} is not a Redis URL: {error}") from None

    def close(self) -> None:
        self._redis.close()

    def _run(self, script: str, keys: Sequence[str], *arguments: str | int) -> Any:
        try:
            return self._redis.eval(_NOW + script, len(keys), *keys, *map(str, arguments))
        except redis.RedisError as error:
            problem = str(error)[:200]
            if "WRONGTYPE" in problem:
                kind = "list" if self._address.stream is None else "stream"
                problem = f"{self._key} or a key beside it is no {kind}. Check `stream` or `list`."
            raise QueueError(f"Redis at {self._address.url}: {problem}") from None


# `lag` is absent before Redis 7, and nil after deletions: then the entries are counted, to a limit.
_READ_STREAM = """
if redis.call('EXISTS', KEYS[1]) == 0 then return {0, 0, -1} end
local group = {['last-delivered-id'] = '0-0', pending = 0, lag = redis.call('XLEN', KEYS[1])}
for _, row in ipairs(redis.call('XINFO', 'GROUPS', KEYS[1])) do
  local found = {}
  for i = 1, #row, 2 do found[row[i]] = row[i + 1] end
  if found.name == ARGV[1] then group = found end
end
local limit = group.lag and 1 or 10000
local next = redis.call('XRANGE', KEYS[1], '(' .. group['last-delivered-id'], '+', 'COUNT', limit)
if #next == 0 then return {0, group.pending, -1} end
local waiting = math.min(math.max(group.lag or 0, #next), redis.call('XLEN', KEYS[1]))
return {waiting, group.pending, math.max(now - string.match(next[1][1], '%d+'), 0)}
"""
_TAKE_ENTRY = """
redis.pcall('XGROUP', 'CREATE', KEYS[1], ARGV[1], '0', 'MKSTREAM')
for _, due in ipairs(redis.call('XPENDING', KEYS[1], ARGV[1], 'IDLE', ARGV[3], '-', '+', 10)) do
  local entry = redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, due[1])[1]
  if entry then return {entry[1], entry[2], due[4] + 1} end
  redis.call('XACK', KEYS[1], ARGV[1], due[1])
end
local new = redis.call('XREADGROUP', 'GROUP', ARGV[1], ARGV[2], 'COUNT', 1, 'STREAMS', KEYS[1], '>')
return new and {new[1][2][1][1], new[1][2][1][2], 1}
"""
_HIDE_ENTRY = """
if #redis.call('XPENDING', KEYS[1], ARGV[1], ARGV[3], ARGV[3], 1, ARGV[2]) == 1 then
  redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, ARGV[3], 'IDLE', ARGV[4], 'JUSTID')
end
"""
_SET_ENTRY_ASIDE = """
local entry = redis.call('XRANGE', KEYS[1], ARGV[2], ARGV[2])[1]
if entry and #redis.call('XPENDING', KEYS[1], ARGV[1], ARGV[2], ARGV[2], 1) == 1 then
  redis.call('XADD', KEYS[2], '*', unpack(entry[2]))
end
redis.call('XACK', KEYS[1], ARGV[1], ARGV[2])
"""


class _Stream(_RedisConnection):
    """Reads a Redis stream as a member of a consumer group."""

    def __init__(self, address: QueueAddress, secret: str | None) -> None:
        super().__init__(address, secret)
        self._group, self._consumer = address.group, f"burstlane-{uuid.uuid4().hex[:12]}"

    def read(self) -> QueueReading:
        waiting, pending, age_ms = self._run(_READ_STREAM, [self._key], self._group)
        return QueueReading(waiting, pending, age_ms / 1000 if age_ms >= 0 else None)

    def take(self) -> Message | None:
        found = self._run(
            _TAKE_ENTRY, [self._key], self._group, self._consumer, self._visibility_ms
        )
        if not found:
            time.sleep(_IDLE_POLL_S)
            return None
        name, pairs, deliveries = found
        keys = [key.decode(errors="replace") for key in pairs[::2]]
        fields = dict(zip(keys, pairs[1::2], strict=True))
        return Message(name.decode(), fields.get("body", pairs[1]), fields, deliveries)

    def hide(self, message: Message, seconds: float) -> None:
        idle_ms = max(self._visibility_ms - round(seconds * 1000), 0)
        self._run(_HIDE_ENTRY, [self._key], self._group, self._consumer, message.id, idle_ms)

    def acknowledge(self, message: Message) -> None:
        script = "redis.call('XACK', KEYS[1], ARGV[1], ARGV[2])"
        self._run(script, [self._key], self._group, message.id)

    def set_aside(self, message: Message) -> None:
        self._run(_SET_ENTRY_ASIDE, [self._key, self._dead], self._group, message.id)


# A list forgets what is popped, so a taken message is kept in a hash, with its deadline in a
# sorted set. The keys are: the list, deadlines, bodies, deliveries, and one that varies.
_READ_LIST = """
local theirs = KEYS[5] and redis.call('LLEN', KEYS[5]) or 0
local overdue = redis.call('ZCOUNT', KEYS[2], '-inf', now)
return {redis.call('LLEN', KEYS[1]) + overdue, redis.call('ZCARD', KEYS[2]) - overdue + theirs}
"""
_TAKE_ITEM = """
local id = redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now, 'LIMIT', 0, 1)[1]
if not id then
  local body = redis.call('LINDEX', KEYS[1], 0)
  if not body then return end
  id = ARGV[1]
  redis.call('HSET', KEYS[3], id, body)
  redis.call('LPOP', KEYS[1])
end
redis.call('ZADD', KEYS[2], now + ARGV[2], id)
return {id, redis.call('HGET', KEYS[3], id), redis.call('HINCRBY', KEYS[4], id, 1)}
"""
_HIDE_ITEM = """
if redis.call('HGET', KEYS[4], ARGV[1]) == ARGV[2] then
  redis.call('ZADD', KEYS[2], 'XX', now + ARGV[3], ARGV[1])
end
"""
_REMOVE_ITEM = """
local body = redis.call('HGET', KEYS[3], ARGV[1])
if body and KEYS[5] then redis.call('RPUSH', KEYS[5], body) end
redis.call('ZREM', KEYS[2], ARGV[1])
redis.call('HDEL', KEYS[3], ARGV[1])
redis.call('HDEL', KEYS[4], ARGV[1])
"""


class _List(_RedisConnection):
    """Reads a Redis list, and keeps each taken message beside it until it is acknowledged."""

    def __init__(self, address: QueueAddress, secret: str | None) -> None:
        super().__init__(address, secret)
        kept = (
            f"{self._key}:burstlane:{suffix}" for suffix in ("deadlines", "bodies", "deliveries")
        )
        self._keys = [self._key, *kept]

    def read(self) -> QueueReading:
        theirs = filter(None, [self._address.processing_list])
        waiting, in_flight = self._run(_READ_LIST, [*self._keys, *theirs])
        return QueueReading(waiting, in_flight, None)

    def take(self) -> Message | None:
        found = self._run(_TAKE_ITEM, self._keys, uuid.uuid4().hex, self._visibility_ms)
        if not found:
            time.sleep(_IDLE_POLL_S)
            return None
        name, body, deliveries = found
        return Message(name.decode(), body, {}, deliveries)

    def hide(self, message: Message, seconds: float) -> None:
        self._run(_HIDE_ITEM, self._keys, message.id, message.deliveries, round(seconds * 1000))

    def acknowledge(self, message: Message) -> None:
        self._run(_REMOVE_ITEM, self._keys, message.id)

    def set_aside(self, message: Message) -> None:
        self._run(_REMOVE_ITEM, [*self._keys, self._dead], message.id)
