"""A SQLite VFS that notes every write and flush, and the files that a power cut at any point could leave."""

from pathlib import Path

import apsw

SECTOR = 512


class Recorder(apsw.VFS):
    """`events` has (kind, file's name, details). A test adds its own among them."""

    def __init__(self):
        super().__init__("recorder", "")
        self.events = []

    def xOpen(self, name, flags):
        return _File(self.events, name, flags)

    def xDelete(self, filename, syncdir):
        super().xDelete(filename, syncdir)
        self.events.append(("delete", Path(filename).name, None))
        if syncdir:
            self.events.append(("flush folder", None, None))


class _File(apsw.VFSFile):
    def __init__(self, events, name, flags):
        # SQLite flushes the folder with a log's first flush. test_flush_order.py sees it do so.
        self._flushes_folder = flags[0] & apsw.SQLITE_OPEN_CREATE and not flags[0] & apsw.SQLITE_OPEN_MAIN_DB
        super().__init__("", name, flags)
        self._events, self._name = events, Path(name if isinstance(name, str) else name.filename()).name

    def xWrite(self, data, offset):
        super().xWrite(data, offset)
        self._events.append(("write", self._name, (offset, bytes(data))))

    def xTruncate(self, newsize):
        super().xTruncate(newsize)
        self._events.append(("write", self._name, (newsize, None)))

    def xSync(self, flags):
        self._events.append(("flush", self._name, None))
        if self._flushes_folder:
            self._flushes_folder = False
            self._events.append(("flush folder", None, None))


class _Contents:
    def __init__(self, data=b""):
        self.flushed, self.pending = bytearray(data), []

    def flush(self):
        for offset, data in self.pending:
            _apply(self.flushed, offset, data)
        self.pending = []

    def after_cut(self, random):
        """Each write that was not flushed is kept, dropped or torn, whatever became of those before it."""
        left = self.flushed.copy()
        fates = random.choice([["drop"], ["keep"], ["tear"], ["keep", "drop"], ["keep"] * 6 + ["tear"]])
        for offset, data in self.pending:
            fate = random.choice(fates)
            if fate == "tear" and data is not None:
                for start in range(-(offset % SECTOR), len(data), SECTOR):
                    if random.random() < 0.5:
                        _apply(left, offset + max(start, 0), data[max(start, 0) : start + SECTOR])
            elif fate == "keep":
                _apply(left, offset, data)
        return bytes(left)


def _apply(file, offset, data):
    """No data is a truncation."""
    file.extend(bytes(max(offset - len(file), 0)))
    file[offset : None if data is None else offset + len(data)] = data or b""


class Disk:
    """Plays events back. A file's creation or deletion is not safe until its folder is flushed."""

    def __init__(self, files):
        self._named = {name: _Contents(data) for name, data in files.items()}
        self._versions = {name: [contents] for name, contents in self._named.items()}
        """All that each name has meant since the folder was flushed."""

    def _rename(self, name, contents):
        self._named[name] = contents
        self._versions.setdefault(name, [None]).append(contents)

    def play(self, kind, name, details):
        if kind == "write":
            if self._named.get(name) is None:
                self._rename(name, _Contents())
            self._named[name].pending.append(details)
        elif kind == "flush" and self._named.get(name):
            self._named[name].flush()
        elif kind == "delete":
            self._rename(name, None)
        elif kind == "flush folder":
            self._versions = {name: [contents] for name, contents in self._named.items()}

    def after_cut(self, random):
        left = {name: random.choice(versions) for name, versions in sorted(self._versions.items())}
        return {name: contents.after_cut(random) for name, contents in left.items() if contents}
