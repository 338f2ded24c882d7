import re
from datetime import datetime, timedelta

import numpy as np
import pytest

from tests.support import zoo as models
from tests.support.servers import assert_close

X = models.frames(2, 4)
MOMENTS = [datetime(2024, 1, 30, 22) + timedelta(hours=23 * n) for n in range(4)]
FORMATS = ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M", "%d %b %Y"]


def table(times, rows, title="when"):
    lines = [",".join([when, *map(str, row)]) for when, row in zip(times, rows, strict=True)]
    return "\n".join([f"{title},a,b,c", *lines])


def scores(rows):
    return np.array([row[-4:] for row in rows[1:]], float)


@pytest.mark.parametrize("form", [*FORMATS, "%s"])
def test_a_newest_first_export_is_sorted_or_refused(predict, form):
    times = [moment.strftime(form) for moment in MOMENTS]
    newest_first = table(times[::-1], X[0, ::-1])
    rows = predict("gru", newest_first, "--time", "when", "--columns", "a,b,c")
    assert [row[0] for row in rows[1:]] == ["4", "3", "2", "1"]
    assert_close(scores(rows), models.gru(X[0]))
    if form in FORMATS:
        assert re.search("line 3: the date in column 'when' is before .* --time", predict("gru", newest_first))
        assert_close(scores(predict("gru", newest_first, "--file-order")), models.gru(X[0, ::-1]))
        assert_close(scores(predict("gru", table(times, X[0]))), models.gru(X[0]))


def test_two_devices_need_an_id_and_one_id_has_two_unicode_forms(predict):
    names = ["café", "roof", "cafe\u0301", "roof"] * 2
    times = [f"{name},{MOMENTS[n // 2]}" for n, name in enumerate(names)]
    mixed = table(times, X.swapaxes(0, 1).reshape(8, 3), "device,when")
    assert re.search("line 3: .* repeats that of line 2; .* --id", predict("gru", mixed))
    assert "--id" in predict("gru", mixed, "--time", "when")
    for flags in [], ["--time", "when"]:
        rows = predict("gru", mixed, "--id", "device", *flags)
        assert_close(scores(rows).reshape(4, 2, 4).swapaxes(0, 1), [models.gru(row) for row in X])


def test_an_ambiguous_day_and_month_is_never_guessed(predict):
    text = table(["01/02/2024", "02/01/2024"], X[0, :2])
    assert re.search(
        "line 2: .* the day can't be told from the month; pass --dates", predict("gru", text, "--time", "when")
    )
    assert_close(scores(predict("gru", text, "--time", "when", "--dates", "mdy")), models.gru(X[0, :2]))
    assert_close(scores(predict("gru", text, "--time", "when", "--dates", "dmy")), models.gru(X[0, 1::-1]))


def test_date_and_time_may_be_two_columns_and_zones_count(predict):
    split = table(["2024-03-01,10:00", "2024-03-01,9:00", "2024-03-02,8:00"], X[0, :3], "day,hour")
    assert "is before that of line 2" in predict("gru", split)
    assert_close(scores(predict("gru", split, "--time", "day,hour")), models.gru(X[0, [1, 0, 2]]))
    clocks_go_back = table(["2024-10-27T02:10+01:00", "2024-10-27T02:50+02:00"], X[0, :2])
    assert_close(scores(predict("gru", clocks_go_back, "--time", "when")), models.gru(X[0, 1::-1]))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2024-01-01", "soon"], "line 3: 'soon' is not a date"),
        (["2024-01-01", ""], "line 3: the time is empty"),
        (["2024-01-01", "2024-01-02T00:00Z"], "line 3: some times have a zone"),
        (["13/01/2024", "01/14/2024"], "line 3: .* another order"),
    ],
)
def test_a_time_that_has_no_place_in_the_order_is_refused(predict, times, message):
    assert re.search(message, predict("gru", table(times, X[0, :2]), "--time", "when"))
