import pytest

from scalable_fa.engine.reader import Reader


class Reads:
    """Counts the blocks that sweeps go over, and interrupts the run after `limit` of them."""

    count = 0
    limit = None


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    counter, panels = Reads(), Reader.panels

    def counted(*arguments):
        if counter.limit is not None and counter.count >= counter.limit:
            raise KeyboardInterrupt
        counter.count += 1
        return panels(*arguments)

    monkeypatch.setattr(Reader, "panels", counted)
    return counter
