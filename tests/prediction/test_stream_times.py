"""A stream reads a row's time as a table would."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

import pytest

import undertow as ut

MODEL = ut.local_level(1e-4, 1, continuous=True)
LONDON = ZoneInfo("Europe/London")


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        (["2024-03-30", "2024-03-31"], 86_400),
        (["2024-03-30", "2024-03-30 06:00"], 21_600),
        (["2024-02", "2024-03"], 29 * 86_400),
        ([date(2024, 3, 30), "2024-03-30T00:01:00"], 60),
        (["2024-03-31T00:30Z", "2024-03-31T02:30+01:00"], 3600),
        ([datetime(2024, 3, 31, hour, 30, tzinfo=LONDON) for hour in (0, 2)], 3600),  # the clocks go forward
    ],
)
def test_dates_lie_their_seconds_apart(times, seconds):
    stream = MODEL.stream()
    stream.update(1.0, time=times[0])
    residual = stream.residuals(3.0, time=times[1])["observation"].item()
    assert residual == pytest.approx(2 / (2 + 1e-4 * seconds) ** 0.5)
    stream.update(3.0, time=times[1])
    assert stream.log_likelihood == pytest.approx(MODEL.log_likelihood(ut.Sequences([1.0, 3.0], time=[0, seconds])))


@pytest.mark.parametrize("time", ["31/03/2024", "2024-03-29", "2024-04-01T00:00Z", "5"])
def test_a_time_that_cannot_follow_is_refused(time):
    stream = MODEL.stream()
    stream.update(1.0, time="2024-03-30")
    with pytest.raises(ut.UndertowError, match="Row 1 of the stream has the time"):
        stream.update(1.0, time=time)
    assert stream.rows == 1
