import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.engine.logs.display import Display, readable_lines
from tao_airflow.engine.logs.parser import LogParser, gap_line
from tao_airflow.pod.templates import script
from tao_airflow.state.log_cursor import Cursor

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
MARK = b"@tao-status:job@"
texts = st.one_of(
    st.binary(max_size=20).map(lambda text: text.replace(b"\n", b"")),
    st.sampled_from([b"same", b"", b"2026-01-01T00:00:00.000000000Z looks stamped", b"\rbar" * 5000]),
)


def stamp(tick, zone="Z"):
    return f"2026-01-01T05:{tick // 180:02}:{tick // 3 % 60:02}.{tick % 3:09}{zone}".encode()


def served(entries, since=""):
    """As the kubelet serves them: from a whole second on."""
    return b"".join(at + b" " + text + b"\n" for at, text in entries if at[:19] >= since[:19].encode())


@seeded
@given(st.lists(st.tuples(st.integers(0, 2), texts), max_size=25), st.data())
def test_any_chunking_and_any_reconnects_give_each_line_once(steps, data):
    ticks = [sum(step for step, _ in steps[: number + 1]) for number in range(len(steps))]
    entries = [(stamp(tick), text) for tick, (_, text) in zip(ticks, steps, strict=True)]
    parser, kept = LogParser(Cursor(), "job", None), b""
    for last in [False] * data.draw(st.integers(0, 5)) + [True]:
        if data.draw(st.booleans()):  # Another process takes over.
            parser = LogParser(parser.cursor, "job", None)
        stream = served(entries, parser.reconnect())
        stream = stream if last else stream[: data.draw(st.integers(0, len(stream)))]
        cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=6)))
        kept += b"".join(parser.feed(stream[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    assert kept == b"".join(text + b"\n" for _, text in entries)
    assert (parser.cursor.lines, parser.cursor.offset, parser.in_step) == (len(entries), len(kept), True)


def test_a_rotation_between_two_connections_is_marked():
    parser = LogParser(Cursor(), "job", "/data/copy.log")
    kept = parser.feed(served([(stamp(1), b"first")]))
    parser.reconnect()
    kept += parser.feed(served([(stamp(9), b"last")]))
    assert kept == b"first\n" + gap_line("/data/copy.log") + b"last\n"
    assert parser.cursor.lines == 2
    assert parser.cursor.gap


def test_it_resumes_by_the_nodes_clock_and_zone():
    parser = LogParser(Cursor(), "job", None)
    parser.feed(served([(stamp(4, "+05:30"), b"line")]))
    assert parser.reconnect() == "2025-12-31T23:30:01Z"


def test_a_relayed_status_is_taken_out_also_from_the_middle_of_a_long_line():
    stream = served([(stamp(1), MARK + b"1 {}"), (stamp(2), b"x" * 16384 + MARK + b"2 {}"), (stamp(3), b"rest")])
    for size in (1, 7, 9000, len(stream)):
        parser = LogParser(Cursor(), "job", None)
        kept = b"".join(parser.feed(stream[at : at + size]) for at in range(0, len(stream), size))
        assert (kept, parser.statuses, parser.cursor.lines) == (b"x" * 16384 + b"rest\n", [b"1 {}", b"2 {}"], 1)


def test_the_kubelets_own_error_is_not_taken_for_output():
    parser = LogParser(Cursor(), "job", None)
    kept = parser.feed(
        served([(stamp(1), b"real")]) + b"unable to retrieve container logs for containerd://1", last=True
    )
    assert (kept, parser.in_step) == (b"real\n", False)


@pytest.mark.parametrize(
    ("line", "shown"),
    [(b"\r1%\r50%\r100%\r", "100%"), (b"\x1b[31mred\x1b[0m\ttab", "red\ttab"), (b"a\xffb\x00", "a\ufffdb")],
)
def test_a_line_reads_as_a_terminal_would_leave_it(line, shown):
    assert readable_lines(line) == [shown]


def test_a_flood_is_bounded_and_every_line_is_shown_or_counted():
    display = Display("job", 0.0)
    batches = [b"".join(b"%d\n" % (second * 5000 + n) for n in range(5000)) for second in range(60)]
    shown = [line for second, batch in enumerate(batches) for line in display.show(batch, second)] + display.finish()
    hidden = sum(int(line.split()[1]) for line in shown if line.startswith("…"))
    lines = [int(line) for line in shown if line.isdigit()]

    assert len(lines) + hidden == 300_000
    assert len(lines) < 1200
    assert lines == sorted(set(lines))
    assert (lines[0], lines[-1]) == (0, 299_999)


def test_a_burst_of_long_lines_is_bounded_by_its_size():
    assert len(Display("job", 0.0).show((b"x" * 1600 + b"\n") * 1000, 0.0)) == 100


@seeded
@given(
    st.lists(st.sampled_from([b"abab", b"ab", b"a", b"abab-long", b"-", b"\n", b"\xff"]), max_size=12),
    st.integers(1, 9),
)
def test_the_mask_hides_a_credential_however_it_is_split(pieces, size):
    text, printed = b"".join(pieces), bytearray()
    chunks = iter([text[at : at + size] for at in range(0, len(text), size)])
    module = {"__name__": "mask"}
    exec(script("mask.py"), module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", {"TAO_RUN_MASK": "A B", "A": "abab", "B": "abab-long"})
        patch.setattr(os, "read", lambda *_: next(chunks, b""))
        out = type("Out", (), {"write": printed.extend, "flush": staticmethod(lambda: None)})
        module["sys"] = type("Sys", (), {"stdout": type("Stdout", (), {"buffer": out})})
        module["main"]()
    assert b"abab" not in printed
    assert printed.replace(b"***", b"").count(b"\n") == text.count(b"\n")
    assert (b"***" in printed) == (b"abab" in text)
    assert b"abab" in text or printed == text


def test_the_mask_knows_a_credentials_json_and_url_spellings():
    environment = {"TAO_RUN_MASK": "A SHORT", "A": 'p"ss/word', "SHORT": "on"}
    command = [sys.executable, "-IS", "-c", script("mask.py")]
    printed = subprocess.run(command, input=b'p\\"ss/word p%22ss%2Fword on', env=environment, capture_output=True)
    assert printed.stdout == b"*** *** on"
