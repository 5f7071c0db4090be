import orjson
import pytest
from callboard.persistence.journal.compression import Compressor
from callboard.persistence.journal.fold import fold
from callboard.persistence.schema import SETTINGS
from callboard.workflow.errors import StoreError


def entry(rows):
    return orjson.dumps({"settings": [[f"key {number}", number] for number in range(rows)]})


@pytest.mark.parametrize("rows", [1, 5000])
def test_an_entry_of_any_size_is_read_back(rows):
    stored = Compressor().stored(entry(rows))
    assert len(stored) <= max(len(entry(rows)) // 3, 100)
    found = [(table, row) for puts in fold([stored]) for table, text in puts for row in orjson.loads(text)]
    assert found == [(SETTINGS, row) for row in orjson.loads(entry(rows))["settings"]]


def test_no_damage_to_a_compressed_entry_changes_what_is_read():
    stored = Compressor().stored(entry(200))
    cut = [stored[:length] for length in range(len(stored))]
    flipped = [stored[:at] + bytes([stored[at] ^ 0x81]) + stored[at + 1 :] for at in range(len(stored))]
    for damaged in cut + flipped:
        with pytest.raises(StoreError, match="entry 1 of the journal"):
            list(fold([damaged]))
