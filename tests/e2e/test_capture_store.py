"""Captured rows on their way to ClickHouse and to files, without a model."""

import contextlib
import itertools
import re
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.capture_rank import Refused, relay
from support.capture_site import (
    AWKWARD,
    Site,
    assert_same,
    columns,
    keyed,
    mcapture,
    numbered,
    random_rows,
)
from support.clickhouse import (
    BASE_TABLE,
    KINDS,
    Chdb,
    ClickHouse,
    as_array,
    closed_port,
    manual_queries,
    read_capture,
    table_name,
)
from support.processes import wait_until


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("clickhouse")) as started:
        yield started


@pytest.fixture(scope="module")
def chdb(tmp_path_factory):
    with Chdb(tmp_path_factory.mktemp("chdb")) as started:
        yield started


@pytest.fixture
def server(request):
    return request.getfixturevalue(getattr(request, "param", "debian"))


on_both_engines = pytest.mark.parametrize("server", ["debian", "chdb"], indirect=True)


@pytest.fixture
def site(server, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(server, tmp_path, stack)


@on_both_engines
def test_every_table_reaches_the_server_and_the_files_once(site):
    files = site.folder / "files"
    rank = site.rank(capture_dir=files, batch_bytes=10000)
    assert rank.begin() == 0
    rank.open()
    rows = {kind: random_rows(kind, 12) for kind in KINDS}
    for kind in KINDS:
        rank.add(kind, rows[kind][:5], flush=True).add(kind, rows[kind][5:])
    counts = rank.close()
    assert [counts[name] for name in ("captured", "in_files", "sent", "spooled", "lost")] == [
        96,
        96,
        96,
        0,
        0,
    ]
    assert (rank.errors, site.spooled()) == ("", [])

    mcapture("send", files)
    for kind in KINDS:
        assert_same(site.rows(kind), rows[kind])
        assert_same(read_capture(files, kind), rows[kind])
        described = site.server.select(f"DESCRIBE TABLE {site.database}.{table_name(kind)}")
        assert [(column["name"], column["type"]) for column in described] == columns(kind)


@on_both_engines
def test_clickhouse_reads_the_files_in_place(site):
    files = site.server.folder / "user_files" / site.database
    rows = random_rows("tensors", 9)
    rank = site.rank(host="", capture_dir=files).open()
    rank.add("tensors", rows[:4], flush=True).add("tensors", rows[4:]).close()
    if isinstance(site.server, Chdb):
        source = f"file('{files}/*/*/tensors-*.native')"
    else:
        (path,) = files.rglob("*.native")
        source = f"file('{path}', 'Native', '{', '.join(map(' '.join, columns('tensors')))}')"
    assert_same(site.server.select(f"SELECT * FROM {source}"), rows)

    assert "give --dmi-db-host" in mcapture("send", files, status=1).stderr
    mcapture("send", files, *site.server.flags)
    assert_same(site.rows("tensors"), rows)
    assert_same(read_capture(files), rows)


@on_both_engines
def test_names_with_quotes_and_sql_stay_text(site):
    names = {"model_id": AWKWARD, "database": AWKWARD[:30], "table": AWKWARD}
    for attempt in range(2):
        rank = site.rank(spool_dir=site.folder / f"spool-{attempt}", **names)
        assert rank.begin() == attempt
        assert rank.open().add("scalar_int", numbered([1], attempt_id=attempt)).close()["sent"] == 1
    found = site.server.rows("scalar_int", names["database"], AWKWARD)
    assert_same(found, [keyed(model_id=AWKWARD, global_batch_id=1, value=1, attempt_id=n) for n in range(2)])


@on_both_engines
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("value`? Int64", "value Int32", "its column 17 is `value Int32`, and should be `value Int64`"),
        ("value`? Int64", "value Int64, more String", "its column 18 is `more String`, and should be absent"),
        ("= MergeTree", "= ReplacingMergeTree", "its engine is ReplacingMergeTree"),
        ("attempt_id, invocation_id", "invocation_id, attempt_id", "its order is (model_id, act_name, "),
        (", invocation_id\\)(?=\\s*ORDER)", ")", "its primary key is (model_id, act_name, "),
    ],
    ids=["type", "extra", "engine", "order", "key"],
)
def test_a_table_that_does_not_match_is_refused_by_name(site, old, new, reason):
    key = ", ".join(name for name, _ in columns("scalar_int")[:14])
    create = (
        f"CREATE TABLE {site.database}.{BASE_TABLE}_scalar_int "
        f"({', '.join(map(' '.join, columns('scalar_int')))}) "
        f"ENGINE = MergeTree PRIMARY KEY ({key}) ORDER BY ({key})"
    )
    site.server.query(f"CREATE DATABASE {site.database}")
    site.server.query(re.sub(old, new, create))
    with pytest.raises(Refused, match=rf"`{BASE_TABLE}_scalar_int` .* not DMI's: {re.escape(reason)}"):
        site.rank().begin()
    assert len(site.server.select(f"SHOW TABLES FROM {site.database}")) == 1


@on_both_engines
@pytest.mark.parametrize("interval", [1, 10])
def test_the_queries_of_the_manual(site, interval):
    rng = np.random.default_rng(0)
    # An earlier and longer run, a fresh one with the same model id, and its resume.
    steps = [(1, 2, 3, 4), (1, 2), (2, 3)]
    # By attempt, step, sample, the sample's piece, and layer.
    counts, entropy = rng.integers(0, 300, (3, 5, 3, 2, 2, 5)), rng.random((3, 5, 3, 2, 2))
    loss, unmasked = rng.random((3, 5, 3, 2)), rng.integers(1, 5, (3, 5, 3, 2))
    unmasked[:, :, 1, 0] = unmasked[:, 2, 2] = 0
    edges = [0, 4, 16]
    rank = site.rank().open()
    for at in np.ndindex(loss.shape):
        attempt, step, sample, piece = at
        if step not in steps[attempt]:
            continue
        key = keyed(attempt_id=attempt, global_batch_id=step * interval, sample_index=sample, layer_no=-1)
        key |= {"token_start": edges[piece], "token_end": edges[piece + 1]}
        floats = [key | {"act_name": "lm_per_sample_loss", "value": loss[at]}]
        floats.append(floats[0] | {"phase": "valid", "value": 99.0})
        count = key | {"act_name": "lm_per_sample_loss_token_count", "value": int(unmasked[at])}
        rank.add("scalar_int", [count, count | {"phase": "valid", "value": 99}])
        for layer in range(2):
            key["layer_no"] = layer
            tensor = {"dtype": "int64", "shape": [5], "bytes": counts[at][layer].tobytes()}
            rank.add("tensors", [key | {"act_name": "pre_drop_token_count"} | tensor])
            floats.append(key | {"act_name": "router_token_entropy_mean", "value": entropy[at][layer]})
        rank.add("scalar_float", floats)
    rank.close()
    counts, entropy, loss, unmasked = (x[[1, 2, 2], [1, 2, 3]] for x in (counts, entropy, loss, unmasked))
    entropy = np.average(entropy, axis=2, weights=np.diff(edges))
    loss = {at: np.average(loss[at], weights=unmasked[at]) for at in np.ndindex(3, 3) if unmasked[at].any()}

    def answer(heading, model="my-run"):
        sql = manual_queries()[heading].replace(BASE_TABLE, f"{site.database}.{BASE_TABLE}")
        return [tuple(row.values()) for row in site.server.select(sql.replace("my-run", model))]

    load = counts.sum(axis=(1, 2))
    assert answer("Expert load over time") == [
        ((s + 1) * interval, n, e, load[s, n, e]) for s, n, e in np.ndindex(load.shape)
    ]
    np.testing.assert_allclose(answer("Routing entropy by layer"), list(enumerate(entropy.mean(axis=(0, 1)))))
    worst = sorted(loss, key=loss.get, reverse=True)
    np.testing.assert_allclose(
        answer("The worst samples"), [((s + 1) * interval, 0, 0, n, loss[s, n]) for s, n in worst]
    )
    assert [answer(heading, "absent") for heading in manual_queries()] == [[]] * 3


def test_the_example_decodes_tensors():
    row = {"dtype": "bfloat16", "shape": [2, 1], "bytes": bytes([0x80, 0x3F, 0x20, 0xC0])}
    assert as_array(row).tolist() == [[1.0], [-2.5]]
    assert as_array(row | {"dtype": "int32", "shape": [1]}).tolist() == [-0x3FDFC080]


def test_rows_arrive_while_the_run_goes_on(site):
    rank = site.rank(batch_age=50)
    rank.begin()
    rank.open().add("scalar_int", numbered([1]))
    assert wait_until(site.rows) == numbered([1])


def test_a_frozen_server_holds_nothing_up(site):
    with site.server.frozen():
        rank = site.rank(patience=100)
        assert rank.begin() == 0
        rank.open()
        for step in range(20):
            rank.add("scalar_int", numbered([step]), flush=True)
        counts = rank.close()
    assert (counts["sent"], counts["spooled"]) == (0, 20)
    assert f"does not answer; captured rows will wait in {site.spool}" in rank.errors
    assert counts["line"].endswith(f"mcapture send {site.spool}")
    assert "waiting   20 rows in 20 files" in mcapture("status", site.spool).stdout

    assert "sent 20 rows" in mcapture("send", site.spool).stdout
    assert "nothing is left" in mcapture("send", site.spool).stdout
    assert_same(site.rows(), numbered(range(20)))


def test_an_outage_is_reported_once_and_so_is_its_end(site):
    rank = site.rank().open()
    site.server.kill()
    try:
        rank.add("scalar_int", numbered([1]), flush=True)
        wait_until(lambda: rank.errors)
    finally:
        site.server.start()
    assert rank.close()["sent"] == 1
    down, up = rank.errors.splitlines()
    assert f"cannot reach ClickHouse at 127.0.0.1:{site.server.port}" in down
    assert up.endswith("has taken the captured rows that waited")


def test_rows_arrive_once_whatever_befalls_an_insert(site):
    def kill(forward, share, first=lambda: None):
        forward(share, meanwhile=lambda: (first(), site.server.kill()))
        site.server.start()

    def wait_for_rows():
        wait_until(lambda: len(site.rows()) == len(rows))

    late = []
    faults = [
        lambda forward: forward(0.5),  # The request breaks off.
        lambda forward: kill(forward, 0.5),
        lambda forward: kill(forward, 1),
        lambda forward: kill(forward, 1, first=wait_for_rows),
        lambda forward: forward() and None,  # The answer is lost.
        late.append,  # The request arrives after its repetition.
    ]
    pending, rows = [], []
    with relay(site.server.port, lambda forward: pending.pop()(forward) if pending else forward()) as port:
        rank = site.rank(port=port).open()
        for number, fault in enumerate(faults):
            pending.append(fault)
            rows += numbered(range(500 * number, 500 * (number + 1)))
            rank.add("scalar_int", rows[-500:], flush=True)
            wait_until(lambda: not site.spooled())
            assert not pending
        assert late[0]()[0] == 200
        assert rank.close()["sent"] == len(rows)
    assert_same(site.rows(), rows)


@pytest.mark.parametrize(
    "answer",
    [
        (500, b"Code: 242. DB::Exception: Table is in readonly mode"),
        (500, b"Code: 319. DB::Exception: Unknown status of part"),
        (500, b"Code: 999. Coordination::Exception: Session expired"),
        (429, b"<html>Slow down</html>"),
    ],
    ids=["read-only", "unknown status", "keeper", "proxy"],
)
def test_a_sender_waits_out_what_passes(site, answer):
    site.leave_in_spool("scalar_int", numbered([1]))
    answers = [answer]
    with relay(site.server.port, lambda forward: answers.pop() if answers else forward()) as port:
        site.send(port)
    assert not answers
    assert site.rows() == numbered([1])


@pytest.mark.parametrize("before", [b"", b"1\n"])
def test_a_failure_after_the_status_200_is_named(site, before):
    site.leave_in_spool("scalar_int", numbered([1]))
    with relay(site.server.port, lambda _: (200, before + b"Code: 243. DB::Exception: No space\n")) as port:
        assert "refuses: Code: 243. DB::Exception: No space" in site.send(port, status=1).stderr
    assert len(site.spooled()) == 1


def test_a_sender_that_dies_after_its_insert_repeats_no_row(site):
    def insert_and_kill(forward):
        forward()
        rank.process.kill()

    with relay(site.server.port, insert_and_kill) as port:
        rank = site.rank(port=port, batch_bytes=1)
        with contextlib.suppress(AssertionError):  # It may not live to answer.
            rank.open().add("scalar_int", numbered([1]))
        rank.process.wait()
    assert (len(site.spooled()), site.rows()) == (1, numbered([1]))

    # The next insert mixes that row with a new one.
    site.leave_in_spool("scalar_int", numbered([2]))
    assert site.rank().open().close()["sent"] == 2
    assert_same(site.rows(), numbered([1, 2]))


def test_senders_that_race_repeat_no_row(site):
    rows = numbered(range(10000))
    site.leave_in_spool("scalar_int", rows)
    site.rank().begin()
    together, arrivals = threading.Barrier(4), itertools.count()

    def start_together(forward):
        if next(arrivals) < together.parties:
            together.wait(120)
        return forward()

    with relay(site.server.port, start_together) as port, ThreadPoolExecutor(together.parties) as pool:
        list(pool.map(site.send, [port] * together.parties))
    assert_same(site.rows(), rows)


def test_rows_that_only_share_a_key_are_all_kept(site):
    first = random_rows("tensors", 1)[0]
    rows = [first, first | {"bytes": b"other"}, first | {"shape": [7]}, first | {"producer_rank": 7}]
    for row in rows:
        site.rank().open().add("tensors", [row]).close()
    assert_same(site.rows("tensors"), rows)


def test_ranks_and_runs_share_a_spool_over_restarts_of_the_server(site):
    places = list(itertools.product(["my-run", "other-run"], range(3)))
    ranks = [site.rank(model_id=name, rank=n, world_size=3).open() for name, n in places]
    site.rank().begin()
    rows = []
    for step in range(12):
        for rank, (name, n) in zip(ranks, places, strict=True):
            rows += numbered(range(20 * step, 20 * step + 20), model_id=name, producer_rank=n)
            rank.add("scalar_int", rows[-20:], flush=True)
        if step % 4 == 3:
            site.server.kill()
            site.server.start()
    assert [rank.close()["sent"] for rank in ranks] == [240] * 6
    assert_same(site.rows(), rows)


def test_a_smaller_job_sends_what_a_larger_one_left(site):
    for n in range(5):
        site.leave_in_spool("scalar_int", numbered([n]), rank=n, world_size=5)
    ranks = [site.rank(rank=n, world_size=2).open() for n in range(2)]
    assert [rank.close()["sent"] for rank in ranks] == [3, 2]
    assert_same(site.rows(), numbered(range(5)))


def test_a_failing_run_leaves_its_rows_on_the_disk(site):
    with closed_port() as port:
        site.rank(port=port).open().add("scalar_int", numbered([1])).abandon()
        refused = mcapture("send", site.spool, "--wait", 0, status=1)
    assert "cannot reach" in refused.stderr
    assert "still to send: 1 row in 1 file" in refused.stderr
    site.send()
    assert site.rows() == numbered([1])


def test_a_full_spool_counts_what_it_loses_and_recovers(site):
    with closed_port() as port:
        rank = site.rank(port=port, spool_limit_bytes=5000, patience=0).open()
        for step in range(10):
            rank.add("scalar_int", numbered(range(10 * step, 10 * step + 10)), flush=True)
        assert 3500 < sum(path.stat().st_size for path in site.spooled()) <= 5000
        # From a login node, say, when the ranks cannot reach the server.
        report = site.send().stdout
        rank.add("scalar_int", numbered([100]))
        counts = rank.close()
    site.send()
    kept = 100 - counts["lost"]
    assert 0 < kept < 100
    assert_same(site.rows(), numbered([*range(kept), 100]))
    assert counts["spooled"] == 1
    assert f"{counts['lost']} were LOST" in counts["line"]
    assert f"the run LOST {counts['lost']} rows" in report
    assert rank.errors.count("has reached the spool's limit of 5000 bytes") == 1


def test_a_write_that_breaks_off_loses_only_its_own_rows(site):
    files = site.folder / "files"
    rank = site.rank(capture_dir=files).open()
    resource.prlimit(rank.process.pid, resource.RLIMIT_FSIZE, (5000, 5000))
    for numbers in ([0], range(1, 101), [101]):
        rank.add("scalar_int", numbered(numbers), flush=True)
    assert rank.close()["lost"] == 100
    assert "File too large" in rank.errors
    assert_same(site.rows(), numbered([0, 101]))
    assert_same(read_capture(files, "scalar_int"), numbered([0, 101]))
    assert not list(site.folder.rglob("*.partial"))


def test_a_copy_of_a_file_that_is_cut_short_is_refused_by_name(site):
    files = site.folder / "files"
    site.rank(host="", capture_dir=files).open().add("scalar_int", numbered([1, 2])).close()
    (path,) = files.rglob("*.native")
    path.write_bytes(path.read_bytes()[:-8])
    assert f"cannot send {path}" in mcapture("send", files, *site.server.flags, status=1).stderr
    assert site.rows() == []
    with pytest.raises(ValueError, match="cut short"):
        list(read_capture(files, "scalar_int"))


@pytest.mark.parametrize("sender", ["mcapture", "rank"])
def test_a_damaged_file_is_set_aside_and_the_rest_is_sent(site, sender):
    site.leave_in_spool("scalar_int", numbered([1]), numbered([2, 3]), numbered([4]))
    path = site.spooled()[1]
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    if sender == "rank":
        rank = site.rank().open()
        assert rank.close()["lost"] == 2
        assert f"{path} is damaged" in rank.errors
    else:
        assert f"{path} is damaged, and its 2 rows are lost" in site.send(status=1).stderr
    assert_same(site.rows(), numbered([1, 4]))
    assert path.with_suffix(".spool.damaged").exists()
    assert "lost      2 rows" in mcapture("status", site.spool).stdout


def test_an_attempt_follows_those_on_the_server_and_in_the_spool(site):
    site.rank().open().add("iteration_metadata", random_rows("iteration_metadata", 1, attempt_id=6)).close()
    shutil.rmtree(site.spool)
    assert site.rank().begin() == 7
    with closed_port() as port:
        assert site.rank(port=port).begin() == 8
    assert site.rank(model_id="other-run").begin() == 0


def test_mcapture_refuses_other_folders_and_wrong_command_lines(tmp_path):
    assert "holds no run.json" in mcapture("send", tmp_path, status=1).stderr
    assert "No such file" in mcapture("status", tmp_path / "absent", status=1).stderr
    (tmp_path / "run.json").write_text("{}")
    assert "run.json is damaged" in mcapture("status", tmp_path, status=1).stderr
    assert "not in range 0 to 2147483647" in mcapture("send", tmp_path, "--wait", -1, status=2).stderr
    mcapture("send", status=2)
    mcapture(status=2)


def test_mcapture_reads_the_variables_only_for_a_run_without_a_server(site):
    files = site.folder / "files"
    site.rank(host="", capture_dir=files).open().add("scalar_int", numbered([1])).close()
    variables = {"DMI_DB_HOST": site.server.host, "DMI_DB_PORT": site.server.port, "DMI_DB_SECURE": 1}
    variables |= {"DMI_DB_DATABASE": site.database, "DMI_CLICKHOUSE_TABLE": "variable"}
    mcapture("send", files, "--dmi-clickhouse-table", "flag", "--dmi-db-secure=false", **variables)
    assert site.server.rows("scalar_int", site.database, "flag") == numbered([1])
    site.leave_in_spool("scalar_int", numbered([2]))
    mcapture("send", site.spool, "--dmi-db-port", site.server.port, **variables)
    assert site.rows() == numbered([2])


@on_both_engines
def test_mcapture_warns_of_two_runs_with_one_model_id_and_attempt(site):
    def send(attempt, seed):
        files = site.folder / f"files-{attempt}-{seed}"
        manifest = {"model_id": "my-run", "manifest_json": f'{{"attempt_id":{attempt},"seed":{seed}}}'}
        site.rank(capture_dir=files, host="").open().add("topology_manifest", [manifest]).close()
        return mcapture("send", files, *site.server.flags).stderr

    assert [send(0, 1), send(0, 1), send(1, 1)] == [""] * 3
    assert "different runs with the model id `my-run`" in send(0, 2)


def test_mcapture_says_once_that_it_waits_for_a_server(site):
    site.leave_in_spool("scalar_int", numbered([1]))
    with closed_port() as port:
        refused = mcapture("send", site.spool, "--dmi-db-port", port, "--wait", 2, status=1)
    assert refused.stderr.count("; trying for 2 s") == 1


def test_a_damaged_record_hides_no_other_run(site):
    for name in ("a", "b"):
        site.leave_in_spool("scalar_int", numbered([1]), model_id=name)
    min(site.spool.glob("*/run.json")).write_text("{")
    shown = mcapture("status", site.spool, status=1)
    assert "run.json is damaged" in shown.stderr
    assert "model id  b" in shown.stdout
