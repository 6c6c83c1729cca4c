"""Times as arrays, and the regular steps between them: fixed lengths, local days and calendar months."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from undertow.arrays import Bools, Ints
from undertow.data.columns import Array, Coded, Column, plain
from undertow.errors import UndertowError

StepLike = str | float | timedelta | np.timedelta64  # what step= takes

# Clocks jitter and fractional years are rounded. A gap this near to whole steps hides no skipped one.
TOLERANCE = 0.05
_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
_LONGEST_HOLIDAY = 13  # in days from close to opening, as at the lunar new year
_MONTHS = {"y": 12, "q": 3, "mo": 1}
_NANOSECONDS = {"w": 604_800 * 10**9, "d": 86_400 * 10**9, "h": 3_600 * 10**9, "min": 60 * 10**9}
_NANOSECONDS |= {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def as_times(column: Column) -> tuple[Array, tzinfo | None]:
    """Numbers, or datetime64 values (in UTC if they have a zone), and that zone."""
    zone = None
    if isinstance(column, Coded):
        values = [_parse(value) for value in column.values]
        zones = [standard_zone(value.tzinfo) for value in values if isinstance(value, datetime) and value.tzinfo]
        if zones and len(zones) < len(values):
            raise UndertowError("Some times have a time zone and some do not; give all of them one.")
        if zones:
            zone = zones[0] if all(other == zones[0] for other in zones) else _zone_of_offsets(values)
            values = [value.astimezone(UTC).replace(tzinfo=None) for value in values]
        values = [_numpy_time(value) for value in values]
        if len({float if type(value) is int else type(value) for value in values}) > 1:
            raise UndertowError("The times mix dates with numbers; write all of them in one way.")
        table = np.array(values)
        if column.codes.min() < 0:
            table = np.append(table, np.array("NaT", table.dtype) if table.dtype.kind in "Mm" else np.nan)
        column = table.take(column.codes)
    kind = column.dtype.kind
    if kind not in "iufMm" or column.ndim != 1:
        raise UndertowError("time must be one column of numbers, dates or datetimes.")
    if kind in "Mm":
        unit = np.datetime_data(column.dtype)[0]
        unit = {"Y": "D", "M": "D", "W": "D", "h": "s", "m": "s"}.get(unit, unit)
        return column.astype(f"{kind}8[{unit}]", copy=False), zone
    return column.astype(np.float64 if kind == "f" else np.int64, copy=False), None


def _zone_of_offsets(times: list[datetime]) -> tzinfo:
    """Text gives only offsets. If the times keep to one time of day as those change, a zone in which they do."""
    if len({time.time() for time in times}) > 1:
        return UTC
    fitting = (zone for zone in _zones() if all(time.astimezone(zone).time() == time.time() for time in times))
    return next(fitting, UTC)


@cache
def _zones() -> list[ZoneInfo]:
    """Short names come first, since those such as CET claim no city."""
    return [ZoneInfo(name) for name in sorted(sorted(available_timezones() - {"localtime"}), key=len)]


def dates_in_digits(numbers: Array) -> Array | None:
    """The dates that whole numbers such as 199501 or 19950131 spell, if they all do."""
    if numbers.dtype.kind not in "if" or not 180001 <= numbers.min() <= numbers.max() < 22000000 or (numbers % 1).any():
        return None
    digits = (numbers if numbers.max() > 10**6 else 100 * numbers + 1).astype(np.int64)
    year, month, day = digits // 10_000, digits // 100 % 100, digits % 100
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    dates: Array = months + (day - 1) * _DAY
    valid = (year >= 1800) & (year < 2200) & (month >= 1) & (month <= 12) & (dates.astype("M8[M]") == months)
    return dates if valid.all() else None


def zone_named(name: str) -> tzinfo:
    """The zone that Arrow calls "Europe/London" or "+01:00"."""
    try:
        if name[0] in "+-":
            return timezone(datetime.strptime(name, "%z").utcoffset() or timedelta(0), name)
        return ZoneInfo(name)
    except (ValueError, KeyError, OSError):
        raise UndertowError(f"The time zone {name!r} is not known here. Convert the times to UTC.") from None


def standard_zone(zone: tzinfo) -> tzinfo:
    """pytz, which pandas 2 uses, has an object for each of a zone's offsets, and does not choose between them."""
    name = getattr(zone, "zone", None)
    return ZoneInfo(name) if name else zone


def _parse(value: Any) -> Any:
    if not isinstance(value, str):
        return value.to_timestamp() if hasattr(value, "to_timestamp") else value  # a pandas Period
    for read in (int, float, date.fromisoformat, datetime.fromisoformat, _year_and_month):
        with suppress(ValueError):
            return read(value.strip())
    raise UndertowError(f"The time {value!r} is not a number or a date like 2024-03-31; convert it to one.")


def moment(time: Any) -> Any:
    """One time, read as those of a table are, in a form from which another can be subtracted."""
    if type(time) in (float, int):
        return time
    time = _parse(time)
    if isinstance(time, datetime):  # within one zone, Python would subtract the clocks on the wall
        return time.astimezone(UTC) if time.tzinfo else time
    return datetime(time.year, time.month, time.day) if isinstance(time, date) else time


def _year_and_month(text: str) -> date:
    return date.fromisoformat(f"{text}-01")


def _numpy_time(value: Any) -> Any:
    if isinstance(value, date | timedelta) and hasattr(value, "to_numpy"):  # pandas' own keep nanoseconds
        return value.to_numpy()
    if isinstance(value, date):
        return np.datetime64(value)
    return np.timedelta64(value) if isinstance(value, timedelta) else value


def _shift(times: Array, zone: tzinfo | None, to: Literal["local", "utc"]) -> Array:
    """Between UTC and the clock on the wall."""
    if zone is None:
        return times
    distinct, rows = np.unique(times.astype("M8[s]"), return_inverse=True)
    if to == "local":
        offsets = [time.replace(tzinfo=UTC).astimezone(zone).utcoffset() for time in distinct.tolist()]
    else:
        offsets = [-time.replace(tzinfo=zone).utcoffset() for time in distinct.tolist()]
    shifted: Array = times + np.array(offsets, "m8[s]")[rows]
    return shifted


def show(time: Any, zone: tzinfo | None) -> str:
    """One time, for a message."""
    if not isinstance(time, np.datetime64):
        return str(time)
    local = _shift(np.array([time]), zone, "local")[0]
    return str(np.datetime_as_string(local, unit="auto")).replace("T", " ") + (f" {zone}" if zone else "")


def _calendar(local: Array) -> tuple[Array, Array, Array, Array]:
    """The month, the days since it began, whether it is the month's last day, and the time of day."""
    month, day = local.astype("M8[M]"), local.astype("M8[D]")
    return month, day - month, (day + _DAY).astype("M8[M]") != month, local - day


def _tick(times: Array) -> Array:
    """One of the unit in which these times count."""
    return np.ones((), times.dtype.str.replace("M8", "m8"))


class Step(NamedTuple):
    """A regular step: `size` is a number or a timedelta64, or a count if the clock is "months"."""

    size: Any
    clock: Literal["fixed", "days", "months"] = "fixed"

    @property
    def dated(self) -> bool:
        """Whether this is a length of time, and not a plain number."""
        return self.clock == "months" or isinstance(self.size, np.timedelta64)

    def __repr__(self) -> str:
        """The `step=` setting that means this step."""
        if not self.dated:
            return f"{self.size:.12g}"
        units, size = _MONTHS, self.size
        if self.clock != "months":
            units, size = _NANOSECONDS, round(size / np.timedelta64(1, "s") * 10**9)
        if self.clock == "fixed":  # "24h" is not "1d" when the clocks change
            units = {unit: length for unit, length in units.items() if unit not in "wd"}
        return next(f'"{size // length}{unit}"' for unit, length in units.items() if size % length == 0)

    def _check(self, times: Array) -> None:
        if times.dtype.kind not in ("M" if self.clock == "months" else "Mm" if self.dated else "iuf"):
            fitting = "a number" if times.dtype.kind in "iuf" else 'a length of time, such as "1d"'
            raise UndertowError(f"step={self} does not suit these times: it must be {fitting}.")

    def between(self, times: Array, zone: tzinfo | None) -> Array:
        """How many steps, perhaps fractional, lead from each time to the next."""
        self._check(times)
        if self.clock != "fixed":
            times = _shift(times, zone, "local")
        if self.clock == "months":
            times = times.astype("M8[M]").view(np.int64)
        size = self.size
        if times.dtype.kind in "Mm":  # in the times' own unit, since a finer one could overflow
            times, size = times.view(np.int64), size / _tick(times)
        steps: Array = np.diff(times) / size
        return steps

    def after(self, times: Array, zone: tzinfo | None, offsets: Ints, rows: Ints, steps: Ints) -> Array:
        """The times that lie `steps` steps after those of `rows`."""
        self._check(times)
        if self.clock == "fixed":
            later: Array = times[rows] + steps * self.size
            return later
        if self.clock == "days":
            return _shift(_shift(times[rows], zone, "local") + steps * self.size, zone, "utc")
        month, day, last, time_of_day = _calendar(_shift(times, zone, "local"))
        # A short month cuts the day off, so the intended one is read from the whole sequence.
        sequence = offsets.searchsorted(rows, "right") - 1
        latest = np.maximum.reduceat(day, offsets[:-1])
        latest[np.logical_and.reduceat(last, offsets[:-1])] = 30 * _DAY
        intended = np.where(last[rows], latest[sequence], day[rows])
        target = month[rows] + steps * self.size * _MONTH
        days = np.minimum(target + intended, (target + _MONTH).astype("M8[D]") - _DAY)
        return _shift(days + time_of_day[rows], zone, "utc")


def parse_step(step: Any) -> Step:
    """The step that a `step=` setting other than "row" stands for."""
    size = _numpy_time(plain(step))
    if isinstance(step, str) and (match := re.fullmatch(r"(\d{0,9}) *([a-z]+)", step.strip().lower())):
        count, unit = int(match[1] or 1), match[2]
        if unit in _MONTHS and count:
            return Step(count * _MONTHS[unit], "months")
        if unit in _NANOSECONDS:
            size = np.timedelta64(count, {"w": "W", "d": "D", "min": "m"}.get(unit, unit))  # type: ignore[call-overload]
    if isinstance(size, np.timedelta64):
        unit = np.datetime_data(size.dtype)[0]
        if unit in ("Y", "M") and size.astype(int) > 0:
            return Step(int(size.astype("m8[M]").astype(int)), "months")
        if size.astype(int) > 0 and unit != "generic":
            in_days = unit in "WD" if isinstance(step, str) else _in_whole_days(size)
            return Step(size, "days" if in_days else "fixed")
    elif type(size) in (int, float) and 0 < size < 2**63:
        return Step(size)
    raise UndertowError(
        f'step must be "row", a positive number, a timedelta or a text such as "15min", "1d" or "1mo" '
        f"(units: {', '.join(_MONTHS | _NANOSECONDS)}), not {step!r}."
    )


def usual_step(times: Array, zone: tzinfo | None, inside: Bools) -> Step | None:
    """The most common step taken within a sequence. `inside` marks the gaps that lie within one."""
    moves = inside & (times[1:] > times[:-1])
    gaps = np.diff(times)[moves]
    if not len(gaps):
        return None
    usual = _most_common(gaps)
    if times.dtype.kind == "M" and usual >= np.timedelta64(23, "h"):
        local = _shift(times, zone, "local")
        local_gaps = np.diff(local)[moves]
        local_usual = _most_common(local_gaps)
        # The calendar that describes more of the gaps exactly is the one that was meant.
        if usual >= 27 * _DAY:
            month, day, last, _ = _calendar(local)
            change, months = np.diff(day).view(np.int64), np.diff(month).view(np.int64)
            same_day = (change == 0) | ((change > 0) & last[:-1]) | ((change < 0) & last[1:])
            if (whole := moves & same_day & (months > 0)).sum() >= (local_gaps == local_usual).sum():
                return Step(int(_most_common(months[whole])), "months")
        if _in_whole_days(local_usual) and _in_whole_days(local_gaps).sum() >= _in_whole_days(gaps).sum():
            return Step(local_usual, "days")
    return Step(float(f"{usual:.12g}") if times.dtype.kind == "f" else plain(usual))


def _in_whole_days(gaps: Any) -> Any:
    return (gaps % _DAY).astype(np.int64) == 0


def _most_common(gaps: Array) -> Any:
    """The middle of the largest group of nearly equal gaps; of the shortest, if several are as large."""
    ticks = gaps.view(np.int64) if gaps.dtype.kind == "m" else gaps
    if ticks.min() == ticks.max():
        return gaps[0]
    ticks = np.sort(ticks)
    starts = np.flatnonzero(np.diff(ticks, prepend=0))
    ends = ticks.searchsorted(ticks[starts] * (1 + 2 * TOLERANCE), "right")
    best = (ends - starts).argmax()
    return ticks.view(gaps.dtype)[(starts[best] + ends[best] - 1) // 2]


def outages(times: Array, zone: tzinfo | None, inside: Bools) -> Ints:
    """The rows after which a step is skipped. Weekends and holidays do not count in a series of working days."""
    gaps = np.diff(times.view(np.int64))
    gaps = gaps if inside.all() else gaps * inside
    if not len(gaps) or gaps.max() <= 1.5 * gaps.min() or not gaps.any():
        return np.empty(0, np.int64)
    usual = _most_common(gaps[gaps > 0])
    skips = gaps > 1.5 * usual
    day = _DAY / _tick(times)
    if times.dtype.kind == "M" and abs(usual / day - 1) < TOLERANCE:
        # Rounding finds each row's local day, whether or not the clocks have changed since the first.
        first = _shift(times[:1], zone, "local").astype("M8[D]").view(np.int64)
        days = first + np.rint((times - times[0]).view(np.int64) / day).astype(np.int64)
        rows_by_weekday = np.bincount((days + 3) % 7, minlength=7)  # Monday is 0
        # Some markets open on the odd Saturday, and others every Sunday.
        if rows_by_weekday[5:].min() <= 0.02 * len(days):
            skips &= np.diff(days) > _LONGEST_HOLIDAY
    return np.flatnonzero(skips)


def are_working_days(times: Array, zone: tzinfo | None, inside: Bools) -> bool:
    """Whether each row lies on the weekday after the one before, with no holiday."""
    if times.dtype.kind != "M" or not inside.any():
        return False
    days = _shift(times, zone, "local").astype("M8[D]")
    return bool(np.is_busday(days).all() and (np.busday_count(days[:-1], days[1:])[inside] == 1).all())


def working_days_after(times: Array, zone: tzinfo | None, ahead: Ints) -> Array:
    """Each time, so many weekdays later on the local clock."""
    local = _shift(times, zone, "local")
    days = local.astype("M8[D]")
    return _shift(local + (np.busday_offset(days, ahead) - days), zone, "utc")
