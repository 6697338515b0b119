-- A hash of the head that gave the verdict.
ALTER TABLE cases ADD COLUMN head TEXT;

-- "opinion" or "histopathology". Null for a label that was given under schema 1, or by no person.
ALTER TABLE cases ADD COLUMN basis TEXT;

ALTER TABLE cases ADD COLUMN labeller TEXT;

ALTER TABLE cases ADD COLUMN note TEXT;

-- Blind mode keeps the verdict back.
ALTER TABLE cases ADD COLUMN hidden INTEGER NOT NULL DEFAULT 0;

-- It has been hidden ever since the capture, so the next opinion is a blind one.
ALTER TABLE cases ADD COLUMN unseen INTEGER NOT NULL DEFAULT 0;

ALTER TABLE cases ADD COLUMN blind_label TEXT;

-- What each label replaced, in order. Undoing takes the last one back.
CREATE TABLE former_labels (
    step INTEGER PRIMARY KEY,
    number INTEGER NOT NULL REFERENCES cases ON DELETE CASCADE,
    label TEXT,
    basis TEXT,
    labeller TEXT,
    labelled_at TEXT
);

CREATE INDEX former_labels_by_case ON former_labels (number);

-- JPEG. Derived from the images.
CREATE TABLE thumbnails (number INTEGER PRIMARY KEY REFERENCES cases ON DELETE CASCADE, data BLOB NOT NULL);

CREATE INDEX cases_by_examination ON cases (examination);

CREATE INDEX cases_by_lesion ON cases (lesion COLLATE NOCASE, patient);

CREATE INDEX cases_referred ON cases (number) WHERE json_extract(verdict, '$.refer');

CREATE INDEX cases_waiting ON cases (label_order) WHERE label IS NOT NULL AND sealed_group IS NULL AND NOT held_back;

-- Holds every column that agreement is counted from, so that the count never reads the table.
CREATE INDEX cases_judged ON cases (
    substr(captured_at, 1, 10), release, basis, corrected, blind_label, captured_at, status, provisional, label
) WHERE label IS NOT NULL AND NOT provisional AND status = 'ok';

CREATE INDEX cases_in_label_order ON cases (label_order) WHERE label IS NOT NULL;

-- Features that an INT8 engine gave. Nothing learns from them: once the case has a label, they are made again.
CREATE TABLE rough_features (
    number INTEGER NOT NULL,
    trunks TEXT NOT NULL,
    PRIMARY KEY (number, trunks),
    FOREIGN KEY (number, trunks) REFERENCES features ON DELETE CASCADE
) WITHOUT ROWID;
