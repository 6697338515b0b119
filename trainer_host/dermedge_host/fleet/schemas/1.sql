CREATE TABLE state (name TEXT PRIMARY KEY, value);

CREATE TABLE parts (digest TEXT PRIMARY KEY, data BLOB NOT NULL);

-- Each device's latest update. The one before is deleted.
CREATE TABLE updates (
    device TEXT PRIMARY KEY,
    store TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    withdrawals INTEGER NOT NULL,
    patients TEXT NOT NULL, -- JSON: the count of each class
    set_aside TEXT,         -- why it is left out of releases
    in_release INTEGER NOT NULL DEFAULT 0, -- whether the latest release has this very update
    payload BLOB NOT NULL
);

-- Updates that the operator has removed, so that a replay cannot bring one back.
CREATE TABLE forgotten (store TEXT PRIMARY KEY, sequence INTEGER NOT NULL);

CREATE TABLE statuses (device TEXT PRIMARY KEY, online INTEGER NOT NULL, release INTEGER, problem TEXT, drift TEXT);

CREATE TABLE approved_classes (name TEXT PRIMARY KEY);

-- From the identity of a former name to its class. No class is itself an alias of another.
CREATE TABLE aliases (identity TEXT PRIMARY KEY, name TEXT NOT NULL);

CREATE TABLE admitted_modalities (name TEXT PRIMARY KEY);

CREATE TABLE releases (
    number INTEGER PRIMARY KEY,
    made_at TEXT NOT NULL,  -- ISO 8601, UTC
    manifest TEXT NOT NULL,
    classes TEXT NOT NULL,  -- JSON
    updates TEXT NOT NULL,  -- JSON: the sequence number of each device's update in it
    balanced_accuracy REAL  -- on the validation data
);
