"""The tables of an index's catalogue. A new one starts in the first format, and takes every step.

SQLite leaves stray copies of the cells that it moves between pages, even under `secure_delete`. So all text is in
`records`, whose cells are only appended and overwritten where they lie. The other tables hold numbers alone.
"""

import hashlib
import json
from sqlite3 import Connection

FIRST_FORMAT = """
CREATE TABLE about (format INTEGER, model TEXT, width INTEGER, backend TEXT, rows INTEGER, images INTEGER);
CREATE TABLE images (row INTEGER PRIMARY KEY, path TEXT UNIQUE, modality TEXT, digest TEXT);
"""

_SECOND_FORMAT = """
ALTER TABLE about ADD COLUMN revision INTEGER DEFAULT 1;
ALTER TABLE about ADD COLUMN clock TEXT;
ALTER TABLE about ADD COLUMN calibration TEXT;
ALTER TABLE about ADD COLUMN blanks INTEGER DEFAULT 0;
ALTER TABLE about ADD COLUMN vacuum INTEGER DEFAULT 0;
UPDATE about SET vacuum = rows > 0;
ALTER TABLE images RENAME TO earlier;
CREATE TABLE records (id INTEGER PRIMARY KEY, json BLOB);
CREATE TABLE images (
    row INTEGER PRIMARY KEY, record INTEGER, revision INTEGER, path INTEGER, digest INTEGER,
    infrared INTEGER, camera INTEGER, track INTEGER, name INTEGER, time REAL
);
CREATE TABLE free (row INTEGER PRIMARY KEY, revision INTEGER, erased INTEGER);
INSERT INTO records SELECT row, record(path, modality, digest) FROM earlier ORDER BY row;
INSERT INTO images SELECT row, row, 0, hashed(path), hashed(digest), modality = 'infrared', 0, 0, 0, NULL FROM earlier;
DROP TABLE earlier;
CREATE INDEX images_by_path ON images (path);
CREATE INDEX images_by_digest ON images (digest);
CREATE INDEX images_by_revision ON images (revision);
CREATE INDEX free_by_revision ON free (revision);
CREATE INDEX free_by_state ON free (erased)
"""


def hashed(text: str | None) -> int:
    """The number that stands for a text outside `records`. It is 0 for no text."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True) if text else 0


def record(*cells: object) -> bytes:
    return json.dumps(cells, ensure_ascii=False, separators=(",", ":")).encode()


def add_details_and_erasure(database: Connection) -> None:
    database.create_function("hashed", 1, hashed)
    database.create_function("record", 3, record)
    for statement in _SECOND_FORMAT.split(";"):  # executescript would commit.
        database.execute(statement)
    # The rows of replaced images, which the first format left in place. Each lies before its replacement.
    start = 0
    for (row,) in database.execute("SELECT row FROM images ORDER BY row").fetchall():
        if row > start:
            database.executemany("INSERT INTO free VALUES (?, 1, 0)", zip(range(start, row)))
        start = row + 1
