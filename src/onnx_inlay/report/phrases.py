"""Numbers and lists as a report writes them."""

from collections.abc import Mapping, Sequence

from onnx_inlay.artifact.tradeoffs import DeviceMs

EXACT_DB = 200.0


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def some(names: Sequence[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def work(macs: float) -> str:
    return _scaled(macs, 1000, ("MACs", "kMACs", "MMACs", "GMACs", "TMACs"))


def decibels(snr_db: float) -> str:
    return "an exact match" if snr_db >= EXACT_DB else f"{snr_db:.1f} dB"


def share(part: float, whole: float) -> str:
    """Give a percentage that never rounds to all or nothing."""
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "<0.1%" if percent < 0.1 else ">99.9%" if percent > 99.9 else f"{percent:.1f}%"


def roughly(number: float) -> str:
    """Give two digits, which is all that an estimate deserves."""
    return _in_digits(number, 2)


def milliseconds(measured: float) -> str:
    return f"{_in_digits(measured, 3)} ms"


def estimate(time: DeviceMs) -> str:
    return f"{roughly(time.typical)} ms ({roughly(time.low)} to {roughly(time.high)})"


def dims(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _in_digits(number: float, digits: int) -> str:
    return f"{float(f'{number:.{digits}g}'):,.9f}".rstrip("0").rstrip(".")


def _scaled(count: float, step: int, units: tuple[str, ...]) -> str:
    power = sum(count >= step**exponent for exponent in range(1, len(units)))
    return f"{count / step**power:.1f} {units[power]}" if power else f"{count:.0f} {units[0]}"
