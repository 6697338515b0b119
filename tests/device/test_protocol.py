"""A device's side of the protocol, in one process, with the test playing the host."""

import io
from contextlib import suppress
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dermedge.bundle.manifest import digest
from dermedge.config import StudyConfig
from dermedge.device import Who
from dermedge.errors import BundleError, InferenceError, MessageError
from dermedge.fleet import canary, ledger, loader, pieces, signing
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.download import Download
from dermedge.fleet.messages import (
    CHUNK_BYTES,
    Chunk,
    Hello,
    Parts,
    Piece,
    Release,
    Standing,
    Succession,
    Trial,
    decode,
)
from dermedge.fleet.update import Update
from dermedge.inference.embedder import Embedder
from fleets import one_member
from support import jpeg, teach

KEY, SECOND, THIRD = (signing.load_key(signing.new_key()) for _ in range(3))
FLEET = FleetConfig(host_key=signing.public_hex(KEY))


@pytest.fixture(scope="module")
def old(bundle):
    return one_member(bundle, 0)


@pytest.fixture(scope="module")
def new(bundle):
    return one_member(bundle, 1)


@pytest.fixture
def start(make_daemon):
    return lambda **settings: make_daemon(**{"model": None, "fleet": FLEET, **settings})


def stored(daemon, bundle):
    manifest = daemon.device.db.put_bundle(bundle)
    return Parts(manifest, len(daemon.device.db.part(manifest)))


def announce(daemon, number, bundle, finish=True, **more):
    parts = stored(daemon, bundle)
    daemon.fleet.follower.consider(signing.sign(Release(number, parts.manifest, parts.manifest_bytes, 0, **more), KEY))
    while finish and daemon.fleet.follower.step():
        pass


@given(st.integers(1, 3 * CHUNK_BYTES + 1) | st.just(2 * CHUNK_BYTES), st.randoms())
def test_pieces_make_the_whole_in_any_order_and_with_repeats(size, random):
    payload, assembler = (bytes(range(251)) * (size // 251 + 1))[:size], pieces.Assembler()
    *first, last = (decode(own, Piece, packed=True) for own in pieces.cut(payload))
    assert not any(assembler.add("a", piece) for piece in random.sample(first * 2, 2 * len(first)))
    assert assembler.add("a", last) == payload


def test_pieces_that_never_end_take_bounded_memory_and_altered_ones_are_refused(monkeypatch):
    monkeypatch.setattr(pieces, "MAX_HELD_BYTES", 2 * CHUNK_BYTES)
    assembler, (first, last) = (
        pieces.Assembler(),
        (decode(own, Piece, packed=True) for own in pieces.cut(bytes(CHUNK_BYTES + 1))),
    )
    for sender in "abc":
        assembler.add(sender, first)
    assert (bool(assembler.add("c", last)), assembler.add("a", last)) == (True, None)
    with pytest.raises(MessageError, match="altered"):
        assembler.add("b", msgspec.structs.replace(last, data=b"x" * len(last.data)))


@given(st.data())
def test_no_change_to_a_signed_update_passes_for_its_device(data):
    plain = Update("0" * 16, 1, 0, "f" * 64, 0, {}, {}).encode()
    payload = bytearray(signing.sign_update(plain, b"ledger", KEY, "a/update"))
    assert signing.signer_of(bytes(payload), "a/update") == (FLEET.host_key, b"ledger")
    assert Update.decode(bytes(payload)) == Update.decode(plain)
    payload[data.draw(st.integers(0, len(payload) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(MessageError):
        assert signing.signer_of(bytes(payload), "a/update").key is None


def test_what_a_device_signs_holds_only_under_its_own_name():
    hello, update = Hello("0" * 16, 0, "a", 1), Update("0" * 16, 1, 0, "f" * 64, 0, {}, {}).encode()
    signed = signing.sign_as_device(hello, KEY, "a")
    assert signing.verify_device(signed, Hello, "a") == (hello, FLEET.host_key)
    with pytest.raises(MessageError, match="altered"):
        signing.verify_device(signed, Hello, "b")
    with pytest.raises(MessageError, match="another name"):
        signing.signer_of(signing.sign_update(update, b"", KEY, "a"), "b")


def test_a_device_follows_two_rotations_and_then_refuses_the_old_keys(start):
    chain = [
        signing.sign(Succession(signing.public_hex(after)), before)
        for before, after in ((KEY, SECOND), (SECOND, THIRD))
    ]
    with pytest.raises(MessageError, match="not signed with"):
        start().fleet.follower.consider(signing.sign(Release(1, "0" * 64, 1, 0), THIRD, chain[1:]))
    start().fleet.follower.consider(signing.sign(Release(1, "0" * 64, 1, 0), THIRD, chain))
    again = start().fleet.follower
    assert again.announced.number == 1
    for key, links in ((KEY, []), (SECOND, chain[:1])):
        with pytest.raises(MessageError, match="not signed with"):
            again.consider(signing.sign(Release(2, "0" * 64, 1, 0), key, links))


def test_a_download_resumes_within_a_part_and_gets_past_a_broker_that_drops_and_reorders(start, old):
    db, (manifest, parts), fetched = start().device.db, old.pack(), []
    parts[digest(manifest)] = manifest
    while not (download := Download(Parts(digest(manifest), len(manifest)), db)).done:  # a restart each time
        fetch = download.request()
        for offset in reversed(range(fetch.offset, len(parts[fetch.part]), CHUNK_BYTES)[: min(fetch.chunks, 5)]):
            chunk = Chunk(fetch.part, offset, parts[fetch.part][offset : offset + CHUNK_BYTES])
            assert (download.receive(chunk), download.receive(chunk)) == (True, False)
            fetched.append(len(chunk.data))
    assert sum(fetched) == sum(map(len, parts.values()))
    assert (db.bundle(digest(manifest)).trunks, db.one("SELECT count(*) FROM parts")) == (old.trunks, len(parts))


def test_re_embedding_resumes_after_a_restart_while_the_old_trunks_serve_learn_and_forget(start, old, new, monkeypatch):
    announce(daemon := start(), 1, old)
    first, *_ = teach(daemon.device, "even", 10)
    daemon.learner.learn()
    clock, embedded, real = iter(range(10**6)), [], Embedder.embed
    monkeypatch.setattr(loader, "time", type("Clock", (), {"monotonic": staticmethod(lambda: next(clock) / 8)}))
    monkeypatch.setattr(Embedder, "embed", lambda *args: embedded.append(1) or real(*args))
    announce(daemon, 1, old, finish=False, revision=1, upcoming=stored(daemon, new))
    daemon.fleet.follower.step()
    assert daemon.fleet.follower.progress == {"cases_left": 7}
    daemon.device.erase(first)
    daemon.learner.learn()
    assert (Update.decode(daemon.device.outbox.payload).sums["even"][0], daemon.device.outbox.upcoming.payload) == (
        5,
        None,
    )

    daemon = start()
    while daemon.fleet.follower.step():
        assert daemon.device.model.bundle.trunks == old.trunks
    daemon.learner.learn()
    update = Update.decode(daemon.device.outbox.upcoming.payload)
    assert (update.trunks, update.sums["even"][0], update.withdrawals, len(embedded)) == (new.trunks, 5, 1, 9)
    announce(daemon, 2, new)
    assert (daemon.device.model.bundle.trunks, len(embedded)) == (new.trunks, 9)
    assert daemon.device.db.query("SELECT DISTINCT trunks FROM features") == [(new.trunks,)]


@pytest.mark.parametrize("withdrawn", [False, True])
def test_a_release_that_fails_on_captures_gives_way_unless_the_last_holds_withdrawn_data(
    start, old, new, monkeypatch, withdrawn
):
    announce(daemon := start(), 1, old)
    daemon.device.capture(jpeg(), Who())
    announce(daemon, 2, new)
    announce(daemon, 3, new, clean_from=3 * withdrawn)
    real = Embedder.features

    def features(self, inputs):
        if self.members == new.members:
            raise InferenceError("the engine gave nothing")
        return real(self, inputs)

    monkeypatch.setattr(Embedder, "features", features)
    for seed in range(3):
        daemon.device.capture(jpeg(seed=seed), Who())
    daemon.fleet.follower.step()
    assert daemon.device.release.number == (3 if withdrawn else 1)
    assert "the engine gave nothing" in daemon.problems.current["release"]
    if not withdrawn:
        announce(daemon := start(), 4, new)
        assert daemon.device.capture(jpeg(), Who()).release == 1
        with pytest.raises(MessageError, match="not newer"):
            announce(daemon, 2, new)


@pytest.mark.parametrize("how", ["damaged", "died"])
def test_a_release_that_cannot_load_gives_way_to_the_last_good_one(start, old, new, how):
    announce(daemon := start(), 1, old)
    announce(daemon, 2, new)
    if how == "damaged":
        daemon.device.db.query("UPDATE parts SET data = x'00' WHERE digest = ?", digest(new.members[0].graph))
    else:
        daemon.device.db.set(**{f"deaths {new.trunks}": 3})
    daemon = start()
    daemon.fleet.follower.step()
    assert (daemon.device.release.number, bool(daemon.fleet.follower.download)) == (1, how == "damaged")
    assert ("altered" if how == "damaged" else "died 3 times") in daemon.problems.current["release"]


@pytest.mark.parametrize("when", ["announced", "installed"])
def test_a_stop_in_mid_change_leaves_no_release_from_before_a_withdrawal(start, old, new, monkeypatch, when):
    announce(daemon := start(), 1, old)
    announce(daemon, 2, replace(old, head=replace(old.head, counts=old.head.counts + 5)))
    withdrawn = [daemon.device.fallback.manifest, daemon.device.release.manifest]
    if when == "installed":
        announce(daemon, 3, new, finish=False, clean_from=3)
    with monkeypatch.context() as patch:
        patch.setattr(type(daemon.fleet.follower), "_tidy", lambda _: None)
        announce(daemon, 3, new, finish=when == "installed", clean_from=3)
    daemon = start(study=StudyConfig(frozen=True))  # so that no installation tidies up
    daemon.fleet.follower.step()
    kept = [bool(daemon.device.db.part(manifest)) for manifest in withdrawn]
    assert (daemon.device.fallback, kept) == (None, [False, when == "announced"])


def test_a_candidate_whose_parts_were_deleted_is_fetched_again_before_it_serves(start, old):
    announce(daemon := start(), 1, old)
    follower = daemon.fleet.follower
    candidate = stored(daemon, replace(old, head=replace(old.head, counts=old.head.counts + 5)))
    follower.take_trial(Trial(candidate, 1))
    follower.step()
    announce(daemon, 1, old, finish=False, revision=1)
    follower.consider(signing.sign(Release(2, candidate.manifest, candidate.manifest_bytes, 0), KEY))
    follower.step()
    assert (daemon.device.release.number, follower.download.parts) == (1, candidate)


def test_a_canary_reports_only_on_whole_groups_of_held_back_patients(start, old):
    announce(daemon := start(), 1, old)
    teach(daemon.device, "even", 7, held_back=True)
    teach(daemon.device, "ringed", 4, held_back=True)
    teach(daemon.device, "ringed", 5, prefix="shared")
    assert list(canary.jury(daemon.device, daemon.device.model).items()) == [(number, "even") for number in range(1, 6)]
    backwards = replace(old, head=replace(old.head, weights=-old.head.weights))
    daemon.fleet.follower.take_trial(Trial(stored(daemon, backwards), 1))
    daemon.fleet.follower.step()
    (tally,) = daemon.fleet.follower.report.tallies
    assert (tally.label, tally.cases, tally.lost > tally.gained) == ("even", 5, True)
    assert daemon.device.release.number == 1


def test_a_frozen_device_keeps_its_model_and_still_withdraws(start, old, new):
    announce(daemon := start(study=StudyConfig(frozen=True)), 1, old)
    first, *_ = teach(daemon.device, "ringed", 5)
    daemon.learner.learn()
    announce(daemon, 2, new, clean_from=2)
    assert (daemon.device.release.number, daemon.device.model.tuned) == (1, False)
    assert "frozen on release 1" in daemon.problems.current["release"]
    daemon.device.erase(first)
    daemon.learner.learn()
    assert Update.decode(daemon.device.outbox.payload).withdrawals == 1


@pytest.mark.parametrize("readable", [True, False])
def test_cases_from_a_backup_are_never_sealed_anew_as_if_they_had_not_been_sent(start, old, readable):
    announce(daemon := start(), 1, old)
    device = daemon.device
    teach(device, "even", 5)
    daemon.learner.learn()
    written = ledger.write(device.db, SECOND)
    teach(device, "dotted", 4)
    ledger.reconcile(device, Standing("a", sequence=7, withdrawals=1, ledger=written if readable else b""), SECOND)
    teach(device, "dotted", 1, prefix="later")
    daemon.learner.learn()
    update = Update.decode(device.outbox.payload)
    assert (update.sequence, update.withdrawals > 1, list(update.sums)) == (8, True, ["even"] * readable)


def test_a_file_that_is_no_release_is_refused_by_name(start, bundle_file):
    for data, cause in ((bundle_file.read_bytes(), "no signed release"), (b"junk", "damaged"), (b"", "damaged")):
        with pytest.raises(BundleError, match=cause):
            start().fleet.follower.take_file(io.BytesIO(data))
