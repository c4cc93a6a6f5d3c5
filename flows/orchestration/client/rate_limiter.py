"""The rate limit for events to a server that queues them, and drops them if the queue is full."""

import threading
import time
from functools import cache

# A default server's queue holds 10,000 events from all clients, and drains at about 45 per second.
MAX_QUEUED_EVENTS = 4000
EVENTS_PER_SECOND = 30


class RateLimiter:
    """A leaky bucket that estimates how many of this process's events a server has queued."""

    def __init__(self) -> None:
        self._empty_at = time.monotonic()
        self._lock = threading.Lock()

    def get_capacity(self) -> int:
        """Return the number of events that may be sent now."""
        backlog_seconds = max(self._empty_at - time.monotonic(), 0)
        return MAX_QUEUED_EVENTS - int(backlog_seconds * EVENTS_PER_SECOND)

    def add(self, event_count: int) -> None:
        with self._lock:
            self._empty_at = max(self._empty_at, time.monotonic()) + event_count / EVENTS_PER_SECOND


@cache
def get_rate_limiter(url: str) -> RateLimiter:
    """Return the limiter of the server at `url`. Jobs share it, since they fill the same queue."""
    return RateLimiter()
