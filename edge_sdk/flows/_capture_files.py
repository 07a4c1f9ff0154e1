"""Reads one or more capture files as one stream of flows, in time order."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge_sdk.flows._frames import PADDING, SECOND, Array, Frames
from edge_sdk.flows._merge import Clock, merge
from edge_sdk.flows._packet_stream import PacketStream
from edge_sdk.flows._pcap import frames_in
from edge_sdk.flows.batches import concatenate, select
from edge_sdk.flows.layout import Batch
from edge_sdk.flows.payloads import PayloadReader
from edge_sdk.flows.problems import Tally
from edge_sdk.text import counted

_MERGED_FRAMES = 1 << 15
"""Parsed together, however many files they come from."""

_JUMP = 60 * SECOND
_NEIGHBOURS = 9
"""On each side of a packet. Their medians outvote a run of up to five wrong times."""


def flows_of(
    frames: Iterable[Frames], tally: Tally, payloads: PayloadReader | None
) -> Iterator[Batch]:
    stream, any_flows = PacketStream(tally, payloads), False
    for block in chain(frames, [None]):
        if block is None:
            stream.end_all()
        else:
            stream.add(block)
        while stream.ready:
            any_flows = True
            yield stream.ready.popleft()
    stream.report()
    if not any_flows:
        tally.summary.pass_over("packets that hold no IP", tally.summary.not_ip)


def read_frames(blocks: Iterable[bytes], tally: Tally) -> Iterator[Frames]:
    return repair_times(frames_in(blocks, tally), tally)


def repair_times(blocks: Iterable[Frames], tally: Tally) -> Iterator[Frames]:
    """A frame whose time is far from its neighbours' takes the time before it."""
    before: Array = np.zeros(0, np.int64)
    held: list[Frames] = []
    repaired = 0
    for block in chain(blocks, [None]):
        parts, held = [*held, block] if block else held, []
        if not parts:
            break
        frames = _joined(parts)
        ts = frames.rows["ts"]
        times = np.concatenate([before, ts])
        repaired += _repair(times, len(before))
        ts[:] = times[len(before) :]
        # A jump in the last few packets can be judged only with those that follow.
        end = len(ts)
        jumps = np.flatnonzero(np.abs(np.diff(times[-_NEIGHBOURS - 1 :]))[::-1] > _JUMP)
        if block and len(jumps):
            end = max(end - 1 - int(jumps[-1]), 0)
            held = [_part(frames, slice(end, None))]
        before = times[: len(before) + end][-_NEIGHBOURS:]
        if end:
            yield _part(frames, slice(end))
    if repaired:
        tally.warn(f"gave {counted(repaired, 'packet')} with a wrong time that of the one before")


def first_time(frames: Iterator[Frames]) -> float:
    """A file's place among the others, in seconds. One wrong time does not move it."""
    times = next((block.rows["ts"][:_NEIGHBOURS] for block in frames), np.zeros(1, np.int64))
    return int(times[times >= np.median(times) - 24 * 3600 * SECOND].min()) / SECOND


def _repair(times: Array, start: int) -> int:
    """Correct the times from `start` on, and count the corrections."""
    if not (np.diff(times) < -_JUMP).any():
        return 0
    windows = sliding_window_view(np.pad(times, _NEIGHBOURS, "edge"), _NEIGHBOURS)
    medians = np.sort(windows)[:, _NEIGHBOURS // 2]
    before, after = medians[: len(times)], medians[_NEIGHBOURS + 1 :]
    # If the later packets are earlier too, the clock was really set back.
    wrong = (after >= before - _JUMP) & ((times > after + _JUMP) | (times < before - _JUMP))
    wrong[:start] = False
    times[:] = times[np.maximum.accumulate(np.arange(len(times)) * ~wrong)]
    return int(wrong.sum())


def merge_frames(files: Iterable[tuple[float, Iterator[Frames]]]) -> Iterator[Frames]:
    """The frames of several files, each given with its `first_time`."""
    for parts, order in merge((first, map(_with_clock, file)) for first, file in files):
        merged = _part(_joined([_part(*part) for part in parts]), order)
        for start in range(0, len(merged.rows["ts"]), _MERGED_FRAMES):
            yield _part(merged, slice(start, start + _MERGED_FRAMES))


def _with_clock(frames: Frames) -> tuple[Frames, Clock]:
    """A time that is too late holds back no other packet."""
    return frames, np.minimum.accumulate(frames.rows["ts"][::-1])[::-1] / SECOND


def _part(frames: Frames, rows: slice | Array) -> Frames:
    return Frames(frames.data, select(frames.rows, rows))


def _joined(parts: list[Frames]) -> Frames:
    """One block of the frames of all the parts."""
    if len(parts) == 1:
        return parts[0]
    pieces, size = [], 0
    moved: list[Batch] = []
    for data, rows in parts:
        start, end = int(rows["at"].min()), int(rows["end"].max())
        pieces.append(memoryview(data)[start:end])
        moved.append(rows | {name: rows[name] + (size - start) for name in ("at", "end")})
        size += end - start
    return Frames(b"".join([*pieces, PADDING]), concatenate(moved))
