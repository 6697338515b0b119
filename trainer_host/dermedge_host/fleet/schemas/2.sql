-- Who may speak under a name, and how far its case store has come.
CREATE TABLE devices (
    device TEXT PRIMARY KEY,
    key TEXT,                              -- Ed25519, in hexadecimal: enrolled, or the first that was seen
    enrolled INTEGER NOT NULL DEFAULT 0,
    revoked INTEGER NOT NULL DEFAULT 0,
    store TEXT,
    sequence INTEGER NOT NULL DEFAULT 0,
    withdrawals INTEGER NOT NULL DEFAULT 0,
    confirmed INTEGER NOT NULL DEFAULT 1,  -- 0 from a restore of the host until the device has answered
    instances TEXT NOT NULL DEFAULT '{}',  -- JSON: `count` and `beside` of the last few daemons' latest hellos
    conflict TEXT,                         -- why it seems that two devices have this name
    missed_trials INTEGER NOT NULL DEFAULT 0, -- in a row
    ledger BLOB NOT NULL DEFAULT x''       -- encrypted by the device, and handed back after its restore
);

CREATE INDEX devices_by_store ON devices (store);

INSERT INTO devices (device, store, sequence, withdrawals) SELECT device, store, sequence, withdrawals FROM updates;

ALTER TABLE updates RENAME TO former_updates;

-- Each device's latest update in each feature space. The one before is deleted.
CREATE TABLE updates (
    id INTEGER PRIMARY KEY,
    device TEXT NOT NULL REFERENCES devices ON DELETE CASCADE,
    trunks TEXT,            -- null, like sha256, until it has been read from a payload of schema 1
    sha256 TEXT,
    sequence INTEGER NOT NULL,
    patients TEXT NOT NULL, -- JSON: the count of each class
    set_aside TEXT,         -- why it is left out of releases
    outlier TEXT,           -- why the last round left it out; every round judges that afresh
    UNIQUE (device, trunks)
);

-- Apart, so that marking an update does not write its payload again.
CREATE TABLE payloads (id INTEGER PRIMARY KEY REFERENCES updates ON DELETE CASCADE, data BLOB NOT NULL);

INSERT INTO updates (id, device, sequence, patients, set_aside)
SELECT rowid, device, sequence, patients, set_aside FROM former_updates;

INSERT INTO payloads SELECT rowid, payload FROM former_updates;

DROP TABLE former_updates;

-- Published bundles: the one that releases rest on, the one that is to follow it, and those that a rollback may need.
CREATE TABLE bases (
    manifest TEXT PRIMARY KEY,
    shape TEXT NOT NULL,  -- JSON: trunks, features, members
    labels TEXT NOT NULL, -- JSON, of the validation images
    lesions TEXT NOT NULL DEFAULT '[]', -- JSON: a key that images of one lesion share; empty if unknown
    features BLOB NOT NULL,
    former_features BLOB  -- of the same images, under the trunks that served when it was published
);

INSERT INTO bases (manifest, shape, labels, features)
SELECT base.value, shape.value, labels.value, features.value
FROM state AS base, state AS shape, state AS labels, state AS features
WHERE (base.name, shape.name, labels.name, features.name)
    = ('base', 'base_shape', 'validation_labels', 'validation_features');

DELETE FROM state WHERE name IN ('base_shape', 'validation_labels', 'validation_features');

ALTER TABLE releases ADD COLUMN base TEXT;

-- JSON: the sha256 of each update in it, and its patients.
ALTER TABLE releases ADD COLUMN sources TEXT NOT NULL DEFAULT '{}';

ALTER TABLE releases ADD COLUMN reason TEXT;

-- Whether its bundle is still here, and free of anything that was taken back.
ALTER TABLE releases ADD COLUMN kept INTEGER NOT NULL DEFAULT 0;

UPDATE releases SET
    base = (SELECT value FROM state WHERE name = 'base'),
    kept = NOT EXISTS (SELECT 1 FROM state WHERE name = 'restart' AND value)
WHERE number = (SELECT max(number) FROM releases);

-- At most one: what the last round made, until it is released.
CREATE TABLE candidates (
    manifest TEXT PRIMARY KEY,
    base TEXT NOT NULL,
    stage TEXT NOT NULL,    -- trial, waiting or refused
    reason TEXT,
    balanced_accuracy REAL,
    unseen TEXT NOT NULL,   -- JSON: its classes of which the host has too few images
    contents TEXT NOT NULL  -- JSON: the sequence number, sha256 and patients of each update in it
);

CREATE TABLE canaries (device TEXT PRIMARY KEY, report TEXT);

ALTER TABLE statuses ADD COLUMN judges TEXT;

-- The operator's word on whether a class is benign, which goes before the bundle's.
CREATE TABLE marks (identity TEXT PRIMARY KEY, name TEXT NOT NULL, benign INTEGER NOT NULL);

-- Classes that the upcoming base may serve without.
CREATE TABLE retired_classes (name TEXT PRIMARY KEY);

CREATE TABLE audit (number INTEGER PRIMARY KEY, at TEXT NOT NULL, event TEXT NOT NULL, detail TEXT NOT NULL);
