"""Carries TCP connections between the host's loopback and the sandbox's network."""

import contextlib
import socket
import sys
import threading
from collections.abc import Callable

from tao_airflow_sandbox import linux


def relay(listener: socket.socket, port: int) -> None:
    """Pass all that `listener` accepts to a port on this process's loopback, until it is shut down."""
    _in_background(lambda: _accept(listener, port))


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _accept(listener: socket.socket, port: int) -> None:
    with listener, contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_serve, args=(listener.accept()[0], port), daemon=True).start()


def _serve(client: socket.socket, port: int) -> None:
    with client, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = _in_background(lambda: _copy(client, server))
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        for side in (source, sink):
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    _pid, _address, _port, _host_port = sys.argv[1:]
    _accept(linux.listen_in_network_of(int(_pid), _address, int(_port)), int(_host_port))
