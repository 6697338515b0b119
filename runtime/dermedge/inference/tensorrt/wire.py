"""MessagePack over a socket, between the device and a child process."""

import socket
from typing import Any

import msgspec

HEADER_BYTES = 8


def send(link: socket.socket, message: Any) -> None:
    data = msgspec.msgpack.encode(message)
    link.sendall(len(data).to_bytes(HEADER_BYTES, "little") + data)


def receive(link: socket.socket) -> Any:
    return msgspec.msgpack.decode(_read(link, int.from_bytes(_read(link, HEADER_BYTES), "little")))


def _read(link: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := link.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return data
