"""Requests and replies: MessagePack over ZeroMQ, on a Unix socket that is the user's alone."""

import contextlib
import fcntl
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq

from platoon_like.errors import Error
from platoon_like.ipc.address import Address
from platoon_like.ipc.messages import Problem, Request
from platoon_like.text import sizes

MAX_MESSAGE_BYTES = 64 << 20
POLL_MS = 100
LINGER_MS = 1000

_listening: dict[str, int] = {}  # the thread of each listener in this process, by its run's token


class ControllerGone(Error):
    def __init__(self) -> None:
        super().__init__("the run's controller is gone")


class _Reply(msgspec.Struct):
    value: msgspec.Raw
    failure: Problem | None = None


class Channel:
    """The end of the socket from which a worker, the launcher or a command sends requests."""

    def __init__(self, address: Address) -> None:
        if (
            _listening.get(address.token) == threading.get_ident()
            and address.process.pid == os.getpid()
        ):
            raise Error(
                "a command cannot use Client on its own run, since the controller is busy with "
                "that command; to end the run, call controller.stop()"
            )
        self._address = address
        self._turn = threading.Lock()  # a ZeroMQ socket crashes when threads share it
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.REQ)
        # A request may follow one that was never answered, whose late reply is then dropped.
        self._socket.req_relaxed = self._socket.req_correlate = 1
        self._socket.connect(f"ipc://{address.socket}")

    def ask(self, request: Request, reply_type: Any = None, timeout: float = math.inf) -> Any:
        """Wait for the reply while the controller lives. A refusal is raised as an Error."""
        deadline = time.monotonic() + timeout
        with self._turn:
            sent = False
            while True:
                sent = sent or self._send(request)
                live = self._address.live()  # before the poll, so a last reply is still read
                if self._socket.poll(POLL_MS):
                    with contextlib.suppress(zmq.Again):  # it was a late reply
                        reply = msgspec.msgpack.decode(self._socket.recv(zmq.NOBLOCK), type=_Reply)
                        break
                elif not live:
                    raise ControllerGone
                elif time.monotonic() > deadline:
                    raise Error(f"the controller has not answered in {timeout:g} seconds")
        if reply.failure:
            raise reply.failure.error()
        return msgspec.msgpack.decode(reply.value, type=reply_type)

    def tell(self, request: Request) -> None:
        """Send a request that has no reply, without ever waiting."""
        with self._turn:
            self._send(request)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _send(self, request: Request) -> bool:
        try:
            self._socket.send(_encode(request), zmq.NOBLOCK)
        except zmq.Again:  # the controller is far behind with its reading
            return False
        return True


@dataclass(frozen=True)
class Caller:
    """Someone who waits for a reply, which may be sent at any later time."""

    outbox: list[list[bytes]]
    route: list[bytes]

    def reply(self, value: Any = None, failure: Problem | None = None) -> None:
        data = msgspec.msgpack.encode(_Reply(msgspec.Raw(_encode(value)), failure))
        self.outbox.append([*self.route, data])

    def refuse(self, error: Error) -> None:
        self.reply(failure=Problem.of(error))


class Listener:
    """The controller's end of the socket.

    Replies wait in an outbox until the request at hand has been dealt with, so whoever gets one
    finds the control block already up to date.
    """

    def __init__(self, address: Address) -> None:
        address.socket.parent.mkdir(mode=0o700)
        self._folder = os.open(address.socket.parent, os.O_RDONLY)
        fcntl.flock(self._folder, fcntl.LOCK_SH)  # see leftovers.py
        self._decoder = msgspec.msgpack.Decoder(Request)
        self._outbox: list[list[bytes]] = []
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._socket.bind(f"ipc://{address.socket}")
        self._token, _listening[address.token] = address.token, threading.get_ident()

    def receive(self, seconds: float) -> Iterator[tuple[Request, Caller]]:
        """Yield the requests that arrive in the next `seconds`, and send the replies so far."""
        deadline = time.monotonic() + seconds
        self._flush()
        while (left := deadline - time.monotonic()) > 0 and self._socket.poll(int(left * 1000) + 1):
            *route, data = self._socket.recv_multipart()
            caller = Caller(self._outbox, route)
            try:
                request = self._decoder.decode(data)
            except (ValueError, TypeError, RecursionError) as error:
                caller.refuse(Error(f"malformed request: {error}"))
            else:
                yield request, caller
            self._flush()

    def close(self) -> None:
        self._flush()
        self._context.destroy(linger=LINGER_MS)
        os.close(self._folder)
        del _listening[self._token]

    def _flush(self) -> None:
        while self._outbox:
            self._socket.send_multipart(self._outbox.pop(0))


def _encode(value: Any) -> bytes:
    try:
        data = msgspec.msgpack.encode(value, enc_hook=lambda array: array.tolist())
    except (AttributeError, TypeError, OverflowError, UnicodeError, RecursionError) as error:
        raise Error(
            f"a message may hold numbers, strings, lists, dicts and arrays only ({error})"
        ) from None
    if len(data) > MAX_MESSAGE_BYTES:
        limit, size = sizes(MAX_MESSAGE_BYTES, len(data), "MiB")
        raise Error(f"a message may be {limit} at most, and this one is {size}")
    return data
