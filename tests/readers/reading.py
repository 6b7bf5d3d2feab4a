"""Reading bytes as a user's file."""

from tetherlm.readers import open_input


def save(folder, content, name="data"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def located(folder, content, encoding=None, **options):
    with open_input(save(folder, content), encoding, **options) as opened:
        return [(place.removeprefix(f"{folder}/data, "), record) for place, record in opened.records()]


def records(folder, content, encoding=None, **options):
    return [record for _, record in located(folder, content, encoding, **options)]


def text(folder, content, encoding=None):
    with open_input(save(folder, content), encoding) as opened:
        return "".join(opened.text())


def holds_records(folder, content):
    with open_input(save(folder, content)) as opened:
        return opened.holds_records
