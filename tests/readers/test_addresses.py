import pytest
from hypothesis import given
from hypothesis import strategies as st

from tetherlm.corpus.ingest import ingest
from tetherlm.errors import InputError
from tetherlm.readers.addresses import redact


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("postgresql://me:pw@host:5432/db#name", "postgresql://me@host:5432/db#name"),
        ("postgres://host/db?password=pw#name", "postgres://host/db#name"),
        ("postgres://host/db?password=p&w&port=1&sslpassword=pw#name", "postgres://host/db?port=1#name"),
        ("postgresql:/me:pw@host/db#name", "postgresql:/me@host/db#name"),  # After a trip through Path.
        ("host=h dbname=d password='p w'", "host=h dbname=d"),
    ],
)
def test_passwords_are_removed(address, shown):
    assert redact(address) == shown


@pytest.mark.parametrize("text", ["postgresql://me@host:5432/db#name", "data/a:b@c.txt", "x?password=1", ""])
def test_other_text_is_unchanged(text):
    assert redact(text) == text


@given(st.text("ab@:/#?&=% \n"))
def test_a_password_is_removed_whatever_it_holds(password):
    assert redact(f"postgresql://me:{password}@host/db#name") == "postgresql://me@host/db#name"


@pytest.mark.parametrize(
    "address",
    [
        "jdbc:postgresql://host/db?password=secret",
        " postgresql://me:secret@host/db#name",
        "host=h dbname=d password=secret",
        "mysql://me:secret@host/db",
    ],
)
def test_an_address_in_another_form_is_neither_a_folder_nor_shown(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in {"store": address, "texts": ["text"]}, {"store": "store", "files": address}:
        with pytest.raises(InputError, match="postgresql://user@host/db#name") as refusal:
            ingest(**arguments)
        assert "secret" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_a_folder_may_have_an_equals_sign_in_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(ingest(store="user=me/store", texts=["text"])) == 5
