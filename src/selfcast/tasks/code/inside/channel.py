"""Messages between a sandbox and the grader: a length, then that many bytes."""

import os
from collections.abc import Callable

_HEADER_BYTES = 8

# What a judge says. Anything else is a request for the program.
PASSED, FAILED, CRASHED = b"passed", b"failed", b"crashed"


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(_HEADER_BYTES) + message


def read_message(read: Callable[[int], bytes], limit: int | None = None) -> bytes:
    def exactly(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk = read(min(size - len(data), 2**18))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)

    size = int.from_bytes(exactly(_HEADER_BYTES))
    if limit is not None and size > limit:
        raise ConnectionError("the message is too long")
    return exactly(size)


class Channel:
    """The sandbox's end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def send(self, message: bytes) -> None:
        with open(self.descriptor, "wb", closefd=False) as stream:
            stream.write(framed(message))

    def receive(self) -> bytes:
        return read_message(lambda size: os.read(self.descriptor, size))
