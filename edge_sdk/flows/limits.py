"""Limits on input. The manual says what happens past each one."""

BLOCK_BYTES = 1 << 20
"""Bytes per read, which bounds the size of a batch. It must not exceed `MAX_LINE_BYTES`."""

SMALL_BLOCK_BYTES = 1 << 19
"""For labelled files, which a gateway trains on in little memory, and for side logs, whose names
must wait in a bounded table."""

FOLLOWED_BYTES = 1 << 16
"""For a live log. Parsing needs about fifteen times as much memory."""

CAPTURE_BLOCK_BYTES = 1 << 21
"""Bytes of a capture file that are parsed together."""

MAX_GZIP_RATIO, GZIP_UNCHECKED_BYTES = 200, 4 << 20
"""How far a gzip of nearly empty lines may expand, once it has given that many bytes."""

MAX_LINE_BYTES = 1 << 20
MAX_COLUMNS = 2_000
MAX_PREAMBLE_LINES = 200
"""Titles, comments and blank lines above a header."""

MAX_NAME_CHARS = 128
"""A protocol's name, a MAC or a device id in a flow."""

MAX_COUNT = 2**53
"""Packets or bytes of one flow: float64 counts exactly up to here."""

MAX_SECONDS = 1e10
"""A duration, or a time since 1970: the year 2286."""

MAX_PACKET_BYTES = 16 << 20
"""One record or block of a capture file."""

REMEMBERED_FLOWS = 32_768
"""How far apart two copies of a flow may be, and still be found."""

MAX_MERGED_FILES = 32
"""A folder's files that cover the same time, and are read side by side."""

MAX_INTERFACES = 1_024
MAX_OPEN_FLOWS = 16_384
BATCH_FLOWS = 4_096
"""Flows in one batch from a capture."""

MAX_DOMAIN_CHARS = 253
"""A name in DNS, by its standard."""

MAX_NAMED_ADDRESSES, MAX_NAMED_CONNECTIONS = 49_152, 24_576
"""Entries of a name table, over all sources."""

MAX_OPEN_QUERIES = 8_192
"""At least this many DNS queries are remembered."""

MAX_DEVICE_TEXT_CHARS, MAX_URL_CHARS = 96, 255
MAX_ANNOUNCEMENTS_PER_MINUTE = 30_000
