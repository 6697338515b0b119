CREATE TABLE state (name TEXT PRIMARY KEY, value);

CREATE TABLE parts (digest TEXT PRIMARY KEY, data BLOB NOT NULL);

CREATE TABLE sealed_groups (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    label TEXT NOT NULL,
    patients INTEGER NOT NULL
);

CREATE TABLE proposals (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    known_as TEXT, -- null for a likely new class
    provisional_label TEXT
);

CREATE TABLE cases (
    number INTEGER PRIMARY KEY AUTOINCREMENT, -- never reused after an erasure
    captured_at TEXT NOT NULL,                -- ISO 8601, UTC
    file TEXT,                                -- the name of the file that it came from
    examination INTEGER NOT NULL,
    patient TEXT,
    lesion TEXT,
    verdict TEXT NOT NULL,                    -- JSON, as given at capture
    status TEXT NOT NULL,                     -- the verdict's
    modality TEXT,                            -- the verdict's
    release INTEGER,                          -- the one that was serving then
    doubtful INTEGER NOT NULL,
    label TEXT,
    labelled_at TEXT,
    label_order INTEGER,                      -- rises with every label given
    provisional INTEGER NOT NULL DEFAULT 0,   -- the label is the device's own, from unattended mode
    corrected INTEGER NOT NULL DEFAULT 0,     -- the label differs from the verdict
    proposal INTEGER REFERENCES proposals ON DELETE SET NULL,
    typicality REAL,                          -- within its proposal; null until it has been clustered
    reviewed INTEGER NOT NULL DEFAULT 0,      -- a person has answered its proposal
    held_back INTEGER NOT NULL,
    fingerprint TEXT NOT NULL,                -- of the image file's bytes
    sealed_group INTEGER REFERENCES sealed_groups ON DELETE SET NULL,
    share REAL                                -- of its group's mean, in which each patient weighs the same
);

CREATE INDEX cases_by_group ON cases (sealed_group);

CREATE INDEX cases_by_fingerprint ON cases (fingerprint);

CREATE INDEX cases_by_proposal ON cases (proposal);

CREATE INDEX cases_by_label ON cases (label, provisional);

CREATE TABLE images (number INTEGER PRIMARY KEY REFERENCES cases ON DELETE CASCADE, data BLOB NOT NULL);

-- Little-endian float16, in the feature space that `trunks` names. Derived from the images.
CREATE TABLE features (
    number INTEGER NOT NULL REFERENCES cases ON DELETE CASCADE,
    trunks TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (number, trunks)
);

-- Little-endian float32. Derived from the features.
CREATE TABLE group_means (
    number INTEGER NOT NULL REFERENCES sealed_groups ON DELETE CASCADE,
    trunks TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (number, trunks)
);

-- Outlives an erasure, so that an image captured again is not taken for one that was never sent.
CREATE TABLE sent_images (fingerprint TEXT PRIMARY KEY) WITHOUT ROWID;

-- Hashes of the files that a watched folder has given, so that none comes back after a restart or an erasure.
CREATE TABLE seen_files (mark TEXT PRIMARY KEY) WITHOUT ROWID;
