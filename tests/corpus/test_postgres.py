import threading
import traceback
from urllib.parse import quote

import pytest

from tests.corpus.samples import numbered_view, numbers, random_text, text_of
from tetherlm.corpus.corpus import open_corpus
from tetherlm.corpus.ingest import ingest
from tetherlm.errors import InputError, StoreError, TetherError

psycopg = pytest.importorskip("psycopg")

DISCONNECT = (
    "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'tetherlm'"
)


@pytest.fixture
def sql(cluster):
    with psycopg.connect(cluster.url, autocommit=True) as connection:
        yield connection.execute


def name_of(store):
    return store.partition("#")[2]


def test_corpora_in_one_database_leave_each_other_alone(cluster):
    names = ["a", "A", "a%", "x'); DROP TABLE tetherlm_blocks; --", "猫 #1 @home"]
    stores = {name: f"{cluster.url}#{quote(name)}" for name in names}

    def texts():
        yield "changed"
        ingest(store=stores["A"], texts=["!"], append=True)  # While another is being written.

    for name, store in stores.items():
        ingest(store=store, texts=[name]).close()
    ingest(store=stores["a"], texts=texts(), replace=True)
    assert [text_of(open_corpus(store)) for store in stores.values()] == ["changed", "A!", *names[2:]]


def test_a_dropped_connection_loses_no_row(postgres_store, tmp_path, sql, cluster, caplog):
    view = numbered_view("records", 3000, postgres_store, tmp_path)
    expected, served = numbers(*view.batches(500)), []
    for batch in view.batches(500):
        served += numbers(batch)
        sql(DISCONNECT)
    assert served == expected
    assert "Lost the connection" in caplog.text and cluster.password not in caplog.text


def test_a_server_that_is_down_gives_an_error_and_one_that_returns_is_waited_for(
    postgres_store, cluster, monkeypatch
):
    corpus = ingest(store=postgres_store, texts=["abcd"])
    cluster.stop()
    try:
        with monkeypatch.context() as patch:
            patch.setattr("tetherlm.corpus.postgres.RECONNECT_PAUSES", [0])
            for use in corpus.verify, lambda: open_corpus(postgres_store):
                with pytest.raises(StoreError, match=r"cannot reach postgresql://tester@127\.0\.0\.1"):
                    use()
    finally:
        restart = threading.Thread(target=cluster.start)
        restart.start()
    try:
        assert text_of(corpus) == "abcd"
    finally:
        restart.join()


def test_a_server_that_never_answers_is_given_up_on(postgres_store, sql, monkeypatch):
    corpus = ingest(store=postgres_store, texts=["abcd"])
    monkeypatch.setattr("tetherlm.corpus.postgres.RECONNECT_PAUSES", [])
    monkeypatch.setattr("tetherlm.corpus.postgres_session.TIMEOUT_SECONDS", 0.2)
    sql("BEGIN; LOCK tetherlm_blocks")
    with pytest.raises(StoreError, match=r"no answer within 0\.2 s"):
        corpus.verify()


def test_a_connection_lost_in_mid_ingest_leaves_the_earlier_corpus(postgres_store, sql):
    def texts():
        yield "x" * 5_000_000
        sql(DISCONNECT)

    ingest(store=postgres_store, texts=["earlier"])
    with pytest.raises(StoreError, match="cannot reach"):
        ingest(store=postgres_store, texts=texts(), replace=True)
    assert text_of(open_corpus(postgres_store)) == "earlier"


def test_a_full_disk_leaves_the_earlier_corpus(postgres_store, sql):
    ingest(store=postgres_store, texts=["earlier"])
    sql("CREATE FUNCTION no_room() RETURNS trigger AS 'BEGIN RAISE disk_full; END' LANGUAGE plpgsql")
    sql(
        "CREATE TRIGGER t BEFORE INSERT ON tetherlm_blocks"
        " FOR EACH ROW WHEN (NEW.number = 3) EXECUTE FUNCTION no_room()"
    )
    try:
        with pytest.raises(StoreError, match="disk_full"):
            ingest(store=postgres_store, texts=["x" * 100_000], replace=True)
    finally:
        sql("DROP FUNCTION no_room CASCADE")
    assert text_of(open_corpus(postgres_store)) == "earlier"


@pytest.mark.parametrize("condition", ["query_canceled", "out_of_memory"])
def test_a_refused_query_is_reported_as_that_and_not_tried_again(postgres_store, sql, caplog, condition):
    corpus = ingest(store=postgres_store, texts=["abcd"])
    sql(f"CREATE FUNCTION refuse() RETURNS bool AS 'BEGIN RAISE {condition}; END' LANGUAGE plpgsql")
    sql("ALTER TABLE tetherlm_blocks RENAME TO hidden")
    sql("CREATE VIEW tetherlm_blocks AS SELECT * FROM hidden WHERE refuse()")
    try:
        with pytest.raises(StoreError, match=f"PostgreSQL refused a request for .*: {condition}"):
            corpus.verify()
    finally:
        sql("DROP FUNCTION refuse CASCADE; ALTER TABLE hidden RENAME TO tetherlm_blocks")
    assert "Lost the connection" not in caplog.text
    assert text_of(corpus) == "abcd"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE tetherlm_blocks SET data = set_byte(data, 9, 99)", "fails its checksum"),
        ("DELETE FROM tetherlm_blocks", "is missing"),
    ],
)
def test_a_damaged_block_is_named(postgres_store, sql, damage, message):
    corpus = ingest(store=postgres_store, texts=[random_text(50_000)])
    sql(damage + " WHERE corpus = %s AND number = 2", [name_of(postgres_store)])
    with pytest.raises(StoreError, match=f"block 2 of the tokens in .* {message}"):
        corpus.windows(3).batches(10)[0]


def test_replaced_blocks_go_once_no_one_reads_them(postgres_store, sql):
    def generations():
        query = "SELECT count(DISTINCT generation) FROM tetherlm_blocks WHERE corpus = %s"
        return sql(query, [name_of(postgres_store)]).fetchone()[0]

    reader = ingest(store=postgres_store, texts=["first"])
    ingest(store=postgres_store, texts=["second"], replace=True)
    assert generations() == 2
    sql(DISCONNECT)
    ingest(store=postgres_store, texts=["third"], replace=True)
    assert generations() == 1
    with pytest.raises(StoreError, match="was replaced"):
        text_of(reader)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://tester:SECRET@{host}/postgres#a",
        "postgres://tester@{host}/postgres?password=SECRET&sslmode=disable#a",
        "postgresql://tester:SECRET@{host}/postgres",
        "postgresql://tester:SECRET%zz@{host}/postgres#a",
        "postgresql://tester:SECRET@{host}/postgres?colour=red#a",
        "postgresql://tester:x@SECRET@{host}/postgres#a",
        "postgresql://tester:x/SECRET#SECRET@{host}/postgres#a",
        "postgresql+psycopg://tester:SECRET@{host}/postgres#a",
        "mysql://tester:SECRET@{host}/postgres#a",
    ],
)
def test_no_error_shows_a_password(cluster, address):
    with pytest.raises(TetherError) as caught:
        open_corpus(address.format(host=f"127.0.0.1:{cluster.port}"))
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_an_open_corpus_shows_no_password(postgres_store, cluster):
    corpus = ingest(store=postgres_store, texts=["abcd"])
    assert cluster.password not in f"{corpus!r} {corpus.describe()}"
    with pytest.raises(InputError, match="holds no corpus") as caught:
        open_corpus(postgres_store + "x")
    assert cluster.password not in str(caught.value)
