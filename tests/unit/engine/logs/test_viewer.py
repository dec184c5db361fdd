"""Reading archived logs, as the page does."""

import asyncio
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.context import open_context
from tao_airflow.engine.logs.search import TextSearch
from tao_airflow.engine.logs.viewer import MAX_MATCHES, LogView
from tao_airflow.errors import InvalidInput
from tao_airflow.settings import Settings
from tao_airflow.state.lease import Host
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


def with_context(store, work):
    async def run():
        async with open_context(Host.WORKER, Settings(store=store.location), outage_timeout=0.1) as ctx:
            return await work(ctx)

    return asyncio.run(run())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("aAb \n", max_size=12), max_size=8), st.sampled_from(["a", "Ab", "b a"]))
def test_a_search_finds_the_same_lines_however_the_log_is_cut(pieces, text):
    search = TextSearch(text)
    found = [match for piece in [*pieces, "\n"] for match in search.feed(piece.encode(), 999)]
    lines = enumerate("".join(pieces).split("\n"), 1)
    assert found == [(number, line) for number, line in lines if text.lower() in line.lower()]


def test_a_match_deep_in_an_endless_line_is_shown_and_reported_once():
    search = TextSearch("NaN")
    pieces = [b"first\n", *[b"loss 0.1\r" * 9000] * 3, b"loss na", b"n\r" + b"loss nan\r" * 9000, b"\nnan\n"]
    assert [match for piece in pieces for match in search.feed(piece, 999)] == [(2, "loss nan"), (3, "nan")]


def test_logs_are_read_by_rank(store):
    run = add_job(store, "two", nodes=2, logs=[[b"a\nb", b"\n\x1b[31mc\x1b[0m\n"], [b"1%\r99%\n\xffend"]])

    async def read(ctx):
        second, both = LogView(ctx, run, 1), LogView(ctx, run, None)
        tails = [await both.tail(stream, 2) for stream in await both.streams()]
        assert [(tail["lines"], tail["truncated"]) for tail in tails] == [(["b", "c"], True), (["99%", "�end"], False)]
        assert [piece async for piece in second.download(await second.streams())] == [b"1%\r99%\n\xffend"]
        found = [
            (item["rank"], *match)
            async for item in both.search(await both.streams(), "END")
            for match in item["matches"]
        ]
        assert found == [(1, 2, "�end")]
        with pytest.raises(InvalidInput, match="ranks are 0 to 1"):
            LogView(ctx, run, 2)

    with_context(store, read)


def test_a_large_log_is_read_in_flat_memory(store):
    segment = (b"x" * 1023 + b"\n") * 256
    run = add_job(store, "large", logs=[[segment] * 100 + [b"needle\n"]])

    async def read(ctx):
        view = LogView(ctx, run, 0)
        streams = await view.streams()
        tracemalloc.start()
        try:
            size = sum([len(piece) async for piece in view.download(streams)])
            found = [match async for item in view.search(streams, "needle") for match in item["matches"]]
            everywhere = sum([len(item["matches"]) async for item in view.search(streams, "x")])
            last = (await view.tail(streams[0], 500))["lines"][-1]
            return size, found, everywhere, last, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    size, found, everywhere, last, peak = with_context(store, read)
    assert (size, found, everywhere, last) == (100 * len(segment) + 7, [(25601, "needle")], MAX_MATCHES, "needle")
    assert peak < size / 5


def test_without_the_cluster_the_archive_is_shown_with_a_warning(store):
    run = add_job(store, "live", "RUNNING", job_uid="uid", logs=[[b"saved\n"]])

    async def read(ctx):
        view = LogView(ctx, run, 0)
        return [(await view.tail(stream, 9))["lines"] for stream in await view.streams()], view.warnings

    lines, [warning] = with_context(store, read)
    assert lines == [["saved"]]
    assert "Only what is archived so far" in warning
