"""Linux's TPACKET_V3 ring: blocks of frames that the kernel writes into shared memory."""

import ctypes
import mmap
import socket
import struct

import numpy as np

from edge_sdk.flows._frames import PADDING, SECOND, Frames, gather

# From Linux's headers; Python's socket module lacks them.
SOL_PACKET = 263
_PACKET_RX_RING, _PACKET_STATISTICS, _PACKET_VERSION, _TPACKET_V3 = 5, 6, 10, 2
_SO_ATTACH_FILTER, _BPF_RETURN = 26, 0x06
_STATUS, _FRAME_COUNT, _FIRST_FRAME, _USED_BYTES = 2, 3, 4, 5  # words of a block's header
_WITH_KERNEL, _WITH_USER = 0, 1
_FRAME_HEADER = np.dtype([
    ("next", "u4"), ("seconds", "u4"), ("nanoseconds", "u4"), ("captured", "u4"),
    ("wire_bytes", "u4"), ("status", "u4"), ("link_header", "u2"), ("network_header", "u2"),
])  # fmt: skip

HANDOVER_S = 1.0
"""By now the kernel has handed over a block that is not full: it checks twice in this time."""

_BLOCKS, _BLOCKS_PER_READ = 32, 4


class Ring:
    """Set it up before the socket is bound. The socket is readable while a block waits.

    Attributes:
        read: Frames taken from the ring, since the start.
        queued: Frames that the kernel has put in it, as of the last `count`.
        dropped: Frames that found it full, as of the last `count`.
    """

    def __init__(self, sock: socket.socket, size: int, frame_bytes: int) -> None:
        self.read = self.queued = self.dropped = 0
        self._socket, self._next = sock, 0
        # The kernel allocates a power of two for each block.
        self._block_bytes = block = max(1 << (size // _BLOCKS).bit_length() >> 1, mmap.PAGESIZE)
        self._blocks = blocks = max(size // block, 2)
        keep_start = ctypes.create_string_buffer(
            struct.pack("HBBI", _BPF_RETURN, 0, 0, frame_bytes)
        )
        program = struct.pack("HP", 1, ctypes.addressof(keep_start))
        sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        sock.setsockopt(SOL_PACKET, _PACKET_VERSION, _TPACKET_V3)
        request = struct.pack("7I", block, blocks, block, blocks, round(500 * HANDOVER_S), 0, 0)
        sock.setsockopt(SOL_PACKET, _PACKET_RX_RING, request)
        self._memory = mmap.mmap(sock.fileno(), block * blocks)
        self._words = memoryview(self._memory).cast("I")

    @property
    def has_block(self) -> bool:
        return bool(self._words[self._next * self._block_bytes // 4 + _STATUS] & _WITH_USER)

    def count(self) -> None:
        seen, dropped, _ = struct.unpack(
            "3I", self._socket.getsockopt(SOL_PACKET, _PACKET_STATISTICS, 12)
        )
        self.queued += seen - dropped
        self.dropped += dropped

    def take(self, link_type: int) -> Frames | None:
        """Copy the frames of a few blocks, and give the blocks back to the kernel."""
        pieces, starts, size, words = [], [], 0, self._words
        for _ in range(_BLOCKS_PER_READ):
            if not self.has_block:
                break
            # The call takes the ring's lock, which on ARM keeps the reads below after the check.
            self.count()
            start = self._next * self._block_bytes
            header = start // 4
            at, moved = start + words[header + _FIRST_FRAME], size - start
            for _ in range(words[header + _FRAME_COUNT]):
                starts.append(at + moved)
                at += words[at >> 2]
            pieces.append(self._memory[start : start + words[header + _USED_BYTES]])
            size += len(pieces[-1])
            words[header + _STATUS] = _WITH_KERNEL
            self._next = (self._next + 1) % self._blocks
        if not starts:
            return None
        self.read += len(starts)
        data, places = b"".join([*pieces, PADDING]), np.array(starts, np.int64)
        headers = gather(data, places, _FRAME_HEADER)
        places += headers["link_header"]
        rows = {
            "ts": headers["seconds"].astype(np.int64) * SECOND + headers["nanoseconds"] // 1000,
            "link": np.full(len(places), link_type, np.uint16),
            "at": places,
            "end": places + headers["captured"],
            "wire_bytes": headers["wire_bytes"].astype(np.int64),
        }
        return Frames(data, rows)

    def close(self) -> None:
        self._words.release()
        self._memory.close()
