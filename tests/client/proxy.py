"""A loopback proxy that loses replies, in front of a server that may move."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Proxy(socketserver.ThreadingTCPServer):
    """`loses` is asked about each piece of a reply; if it says so, the connection is cut in its place."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port, self.loses, self.lost = port, lambda reply: False, 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def lose_next(self, holding=b""):
        before = self.lost
        self.loses = lambda reply: self.lost == before and holding in reply


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            for end in (self.request, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select([self.request, upstream], [], [])[0]:
                    if not (data := end.recv(2**16)):
                        return
                    if end is upstream and self.server.loses(data):
                        self.server.lost += 1
                        return
                    (self.request if end is upstream else upstream).sendall(data)


@contextmanager
def proxied(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
