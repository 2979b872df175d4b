"""A stretch of network that a test can watch, stall and cut."""

import re
import socket
import threading
import time
from contextlib import contextmanager, suppress

from harness import network

_REQUEST_LINE = re.compile(rb"((?:GET|HEAD|PUT|POST|DELETE|CONNECT) \S+) HTTP/1\.1\r\n")


class Link:
    """Relays TCP to `target`. `requests` are the plain HTTP ones so far, as "METHOD target"."""

    def __init__(self, *target):
        self.requests = []
        self.has_stalled = False
        # Seconds that each plain HTTP request is held up.
        self.delay = 0
        self._target = target
        self._is_cut = False
        self._allowance = None
        self._sockets = []
        self._changed = threading.Condition()

    def __enter__(self):
        self._listener = socket.create_server((network.add_host("link.test", network.SITE), 0))
        self.authority = f"link.test:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self.cut()
        for connection in (self._listener, *self._sockets):
            connection.close()

    def cut(self):
        with self._changed:
            self._is_cut = True
            _hang_up(*self._sockets)

    def mend(self):
        self._is_cut = False

    @contextmanager
    def stalling(self, after):
        """Each connection falls silent once it has carried so many more bytes one way."""
        self._allowance = after
        try:
            yield
        finally:
            with self._changed:
                self._allowance = None
                self._changed.notify_all()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, near):
        far = socket.socket()
        with self._changed:
            self._sockets += [near, far]
            if self._is_cut or far.connect_ex(self._target):
                _hang_up(near)
                return
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(
                target=self._copy, args=(source, sink, source is near), daemon=True
            ).start()

    def _copy(self, source, sink, is_outbound):
        carried = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if is_outbound and (line := _REQUEST_LINE.match(data)):
                    self.requests.append(line[1].decode())
                    time.sleep(self.delay)
                with self._changed:
                    carried = 0 if self._allowance is None else carried + len(data)
                    while self._allowance is not None and carried > self._allowance:
                        self.has_stalled = True
                        self._changed.wait()
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*connections):
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
