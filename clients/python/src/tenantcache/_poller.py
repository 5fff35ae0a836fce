"""Waits for the sockets of the blocking client's background thread."""

import select
import selectors
from collections.abc import Callable
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE
from typing import Protocol

Handler = Callable[[], None]

_MAX_EVENTS = 32


class Poller(Protocol):
    # Whether `modify` takes effect during another thread's `wait`.
    is_modifiable_during_wait: bool

    def register(self, descriptor: int, handler: Handler) -> None:
        """Waits for `descriptor` to be readable, until `modify` changes that."""

    def modify(self, descriptor: int, is_reading: bool, is_writing: bool) -> None: ...

    def unregister(self, descriptor: int) -> None: ...

    def wait(self, timeout: float) -> list[Handler]:
        """Returns the handlers of the descriptors that are ready."""

    def close(self) -> None: ...


def create_poller() -> Poller:
    # gevent replaces the default selector, and a greenlet must not block in epoll.
    has_epoll = hasattr(select, "epoll") and selectors.DefaultSelector.__name__ == "EpollSelector"
    return _EpollPoller() if has_epoll else _SelectorPoller()


class _EpollPoller:
    """Each call disables and enables its socket, which takes 0.6 µs here, and 2.2 through `selectors`."""

    is_modifiable_during_wait = True

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Handler] = {}

    def register(self, descriptor: int, handler: Handler) -> None:
        self._handlers[descriptor] = handler
        self._epoll.register(descriptor, select.EPOLLIN)

    def modify(self, descriptor: int, is_reading: bool, is_writing: bool) -> None:
        if is_writing:
            self._epoll.modify(descriptor, select.EPOLLOUT | (select.EPOLLIN if is_reading else 0))
        else:
            # epoll reports a hangup even with no events. EPOLLONESHOT keeps that from becoming a busy loop.
            self._epoll.modify(descriptor, select.EPOLLIN if is_reading else select.EPOLLONESHOT)

    def unregister(self, descriptor: int) -> None:
        self._epoll.unregister(descriptor)
        del self._handlers[descriptor]

    def wait(self, timeout: float) -> list[Handler]:
        events = self._epoll.poll(timeout, _MAX_EVENTS)
        # Another thread may have unregistered a descriptor since.
        return [handler for descriptor, _ in events if (handler := self._handlers.get(descriptor))]

    def close(self) -> None:
        self._epoll.close()


class _SelectorPoller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[int, Handler] = {}
        # Like epoll, kqueue keeps its registrations in the kernel.
        self.is_modifiable_during_wait = type(self._selector).__name__ == "KqueueSelector"

    def register(self, descriptor: int, handler: Handler) -> None:
        self._handlers[descriptor] = handler
        self.modify(descriptor, is_reading=True, is_writing=False)

    def modify(self, descriptor: int, is_reading: bool, is_writing: bool) -> None:
        # A selector refuses an empty mask, so a descriptor with no events is not in it.
        with suppress(KeyError):
            self._selector.unregister(descriptor)
        if events := (EVENT_READ if is_reading else 0) | (EVENT_WRITE if is_writing else 0):
            self._selector.register(descriptor, events, self._handlers[descriptor])

    def unregister(self, descriptor: int) -> None:
        self.modify(descriptor, is_reading=False, is_writing=False)
        del self._handlers[descriptor]

    def wait(self, timeout: float) -> list[Handler]:
        return [key.data for key, _ in self._selector.select(timeout)]

    def close(self) -> None:
        self._selector.close()
