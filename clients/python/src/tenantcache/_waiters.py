"""What receives a call's result, in place of an `asyncio.Future`."""

import threading
from collections.abc import Callable, Generator
from typing import Any


class ThreadWaiter:
    """Awaiting it blocks the thread, and never suspends the coroutine."""

    __slots__ = ("_is_done", "_lock", "result")

    def __init__(self) -> None:
        self.result: Any = None
        self._is_done = False
        # Only `wait` creates it, since a caller that reads its own reply needs none.
        self._lock: threading.Lock | None = None

    def done(self) -> bool:
        return self._is_done

    def set_result(self, result: Any, /) -> None:
        self.result = result
        self._is_done = True
        if self._lock:
            self._lock.release()

    def cancel(self) -> None:
        self._is_done = True

    def wait(self, timeout: float) -> bool:
        """Returns False if `timeout` seconds passed first."""
        if self._lock is None:
            lock = threading.Lock()
            lock.acquire()
            self._lock = lock
        # Read after `_lock` is set: a result is either seen here, or releases the lock.
        return self._is_done or self._lock.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))

    def __await__(self) -> Generator[Any, None, Any]:
        self.wait(threading.TIMEOUT_MAX)
        return self.result
        yield


class CallbackWaiter:
    """For a call that the client makes by itself. `on_result` runs inside `set_result`."""

    __slots__ = ("_is_done", "_on_result")

    def __init__(self, on_result: Callable[[Any], object] | None) -> None:
        self._is_done = False
        self._on_result = on_result

    def done(self) -> bool:
        return self._is_done

    def set_result(self, result: Any, /) -> None:
        self._is_done = True
        if self._on_result:
            self._on_result(result)
