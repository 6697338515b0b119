"""One client's link to the broker, on loopback. It can cut, hold back and repeat MQTT packets, and records them."""

import socket
import threading
import time
from contextlib import suppress

PUBLISH = 3
BYTES_A_SECOND = 2_000_000  # toward the client; slow enough for the broker's queue to overflow


class Proxy:
    def __init__(self, broker_port, wire):
        self._broker, self._wire = ("127.0.0.1", broker_port), wire
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._sockets = {}  # by the direction in which they are written to
        self._past = {"up": [], "down": []}
        self._held = None
        self.mode = "open"  # or "closed"; or "silent", which swallows everything
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def connected(self):
        return bool(self._sockets)

    def reset(self):
        with self._lock:
            self._drop(self._sockets)

    def hold(self):
        with self._lock:
            self._held = []

    @property
    def held(self):
        return len(self._held)

    def release(self):
        """Last first. Returns how many got out."""
        with self._lock:
            held, self._held = self._held, None
            return sum(self._send(way, packet) for way, packet in reversed(held))

    def repeat(self, rng):
        """The latest messages in each direction, and some from any time before. Returns how many got out."""
        with self._lock:
            return sum(
                self._send(way, packet)
                for way, past in self._past.items()
                for packet in past[-3:] + rng.sample(past, min(5, len(past)))
            )

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            try:
                if self.mode == "closed":
                    raise ConnectionRefusedError
                pair = {"down": client, "up": socket.create_connection(self._broker)}
            except OSError:
                client.close()
                continue
            for way, source in (("up", pair["down"]), ("down", pair["up"])):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=[source, way, pair], daemon=True).start()

    def _pump(self, source, way, pair):
        with source, source.makefile("rb") as stream:
            with suppress(OSError, EOFError):
                while True:
                    self._pass(*_read(stream), way, pair)
            with self._lock:
                self._drop(pair)

    def _pass(self, header, body, way, pair):
        kind, qos, packet = header[0] >> 4, header[0] >> 1 & 3, header + body
        time.sleep(len(packet) / BYTES_A_SECOND if way == "down" else 0)
        if self.mode == "silent":
            return
        with self._lock:
            if kind == PUBLISH:
                self._sockets = pair
                end = 2 + int.from_bytes(body[:2], "big")
                self._wire.append((body[2:end].decode(), body[end + 2 * bool(qos) :]))
            if kind == PUBLISH and not qos:  # others are numbered within one connection
                self._past[way].append(packet)
                if self._held is not None:
                    return self._held.append((way, packet))
            pair[way].sendall(packet)

    def _send(self, way, packet):
        with suppress(KeyError, OSError):
            self._sockets[way].sendall(packet)
            return True
        return False

    def _drop(self, pair):
        for own in pair.values():
            with suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
        if pair is self._sockets:
            self._sockets = {}


def _read(stream):
    header = stream.read(2)
    while len(header) > 1 and header[-1] & 128 and (more := stream.read(1)):
        header += more
    size = sum((byte & 127) << 7 * place for place, byte in enumerate(header[1:]))
    if len(header) < 2 or header[-1] & 128 or len(body := stream.read(size)) < size:
        raise EOFError
    return header, body
