"""In the place of Docker's name server: one name, with an address for each running replica."""

import socket
import socketserver
import struct
import threading

HEADER_SIZE = 12
TYPE_A = 1


class Nameserver(socketserver.UDPServer):
    def __init__(self, name, hosts):
        super().__init__(("127.0.0.1", 0), Answer)
        self.name = bytes([len(name)]) + name.encode() + b"\0"
        self.hosts = list(hosts)
        self.address = "{}:{}".format(*self.server_address)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class Answer(socketserver.BaseRequestHandler):
    def handle(self):
        query, channel = self.request
        question = query[HEADER_SIZE : query.index(0, HEADER_SIZE) + 5]
        hosts = list(self.server.hosts) if question == self.server.name + struct.pack("!HH", TYPE_A, 1) else []
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
        record = struct.pack("!HHHIH", 0xC000 + HEADER_SIZE, TYPE_A, 1, 600, 4)
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        channel.sendto(header + question + answers, self.client_address)
