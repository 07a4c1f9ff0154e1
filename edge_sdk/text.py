"""Text for people: escaping, plurals, numbers and times."""

MAX_TEXT = 300


def printable(text: str) -> str:
    """Text from the network, made safe for one line of a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(value: object) -> str:
    """Someone else's text, made short and safe for one line of a terminal."""
    text = str(value)
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def listed(values: list[str], most: int = 8) -> str:
    more = f" and {len(values) - most} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + more


def one_line(text: str) -> str:
    """Text that is safe in a log and short enough for a message."""
    return "".join(c if c.isprintable() else " " for c in text[:MAX_TEXT])
