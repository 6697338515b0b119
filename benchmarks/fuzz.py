"""Fuzzing the parsers of bundles, messages and the handpiece's lines, with atheris.

Usage: python benchmarks/fuzz.py FOLDER [SECONDS]      each parser for a minute; FOLDER gets logs and failing inputs
       python benchmarks/fuzz.py FOLDER PARSER INPUT   one failing input again

Each input edits a valid one, both before it is hashed or signed and after. It must be read as something sound, or get
the parser's own error in one short, printable line. Any other exception, a warning, or passing a cap is a fault.
Only Python code guides the fuzzer: msgspec and safetensors run, but show it no coverage.
"""

import io
import re
import resource
import subprocess
import sys
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import atheris
import msgspec
import numpy as np
import safetensors.numpy

with atheris.instrument_imports(include=["dermedge"]):
    from dermedge import names
    from dermedge.bundle import Bundle, Member
    from dermedge.bundle.manifest import digest
    from dermedge.bundle.narrowing import rounded
    from dermedge.errors import BundleError, MessageError
    from dermedge.fleet import carrying, pieces, signing
    from dermedge.fleet import messages as m
    from dermedge.fleet.update import Update
    from dermedge.handpiece import protocol
    from dermedge.inference.quality import Quality
    from dermedge.learning.head import Calibration, Head, Voter
    from dermedge.learning.screening import Scope
    from dermedge.learning.whitening import SHRINKAGE, Whitening
    from dermedge.store import database

from mutations import Editor

MAX_MEGABYTES, MAX_SECONDS = 500, 2  # resident, and for one input
MAX_ADDRESS_SPACE = 2**31  # so that a large allocation fails though nothing touches it
MAX_REFUSAL = 500  # what a status or a receipt can carry

JSON, PACKED = msgspec.json, msgspec.msgpack
KEY, OLD_KEY = (signing.Ed25519PrivateKey.from_private_bytes(bytes([number]) * 32) for number in (1, 2))
PUBLIC, TOPIC, HASH, STORE = signing.public_hex(KEY), m.Topics("default").up("d", "update"), "c" * 64, "0" * 16
SUCCESSION, TRIAL = signing.sign(m.Succession(PUBLIC), OLD_KEY), m.Trial(m.Parts(HASH, 900), 3)
FROM_HOST = (
    m.Release(7, HASH, 900, 3, 2, 1, TRIAL.candidate),
    m.Receipt(STORE, 4, "no"),
    m.Standing(STORE, 4, 1, b"ledger"),
    m.Call(STORE),
    TRIAL,
)
FROM_DEVICE = m.Hello(STORE, 1, STORE, 2, STORE, "{}"), m.Report(TRIAL, [m.Tally("MEL", 9, 1, 2, 0, 1)], "no")
UNSIGNED = m.Status(True, 7, "no", ["inputs"], ["MEL"]), m.Fetch(HASH, 0, 2), m.Chunk(HASH, 0, b"data")
LINES = "HELLO 1", "PING {}", "PRESS {} 1 TRIGGER", "PRESS {} 2 12", "PRESS {} 3 NEXT", "PING 00000000", "HELLO 2"


def valid_bundle(bits: int | None, shrinkage: float) -> tuple[bytes, dict[str, bytes]]:
    def drawn(*shape: int) -> np.ndarray:
        return rng.uniform(0.5, 1.5, shape).astype(np.float32)

    rng, neutral, pixels = np.random.default_rng(0), Calibration(), np.zeros((32, 32, 3), np.uint8)
    members = tuple(Member("mid", b"graph", pixels, drawn(6), b"maps", b"int8") for _ in range(2))
    space = [Whitening(drawn(6), drawn(6), np.eye(2, 6), drawn(3), shrinkage) for _ in members]
    matrices = (rounded(own, bits) if bits else own for own in (drawn(3, 12), drawn(3, 14)))
    described = ("NV",), neutral, neutral, {"mole": "NV"}, drawn(3, 14), ("é",)
    head = Head(("MEL", "NV", "é"), drawn(3), *matrices, *described)
    return Bundle(members, space, head, Scope(9.0, head, space, ("NV",)), Quality()).pack()


def edited_bundle(edit: Editor) -> dict[str, bytes]:
    """The entries of its file, with hashes and sizes that are right for the edited parts."""
    listing, parts = edit.pick(BUNDLES)
    parts = dict(parts)
    for name in dict.fromkeys(edit.pick(name for name in parts if len(parts[name]) > 8) for _ in edit.times()):
        tensors = dict(sorted(safetensors.numpy.load(old := parts.pop(name)).items()))
        for key in dict.fromkeys(edit.pick(tensors) for _ in range(1 + edit.below(3))):
            tensors[key] = np.ascontiguousarray(edit.tensor(tensors[key]))
        saved = safetensors.numpy.save(tensors)
        end = 8 + int.from_bytes(saved[:8], "little")
        header = JSON.encode(edit.tree(JSON.decode(saved[8:end])))
        new = edit.bytes(len(header).to_bytes(8, "little") + header + saved[end:])
        listing = listing.replace(f'{name}":{len(old)}'.encode(), f'{name}":{len(new)}'.encode())
        listing, parts[digest(new)] = listing.replace(name.encode(), digest(new).encode()), new
    listing = edit.bytes(JSON.encode(edit.tree(JSON.decode(listing))))
    return {"manifest.json": listing} | {f"parts/{name}": data for name, data in parts.items()}


def zipped(edit: Editor, entries: dict[str, bytes]) -> bytes:
    method = edit.pick([zipfile.ZIP_STORED] * 20 + [zipfile.ZIP_DEFLATED] * 4 + [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number, (name, data) in enumerate(entries.items()):
            archive.writestr(entry := zipfile.ZipInfo(name), data, zipfile.ZIP_STORED if number else method)
            if edit.below(100) == 99:  # in the directory only; beyond 32 bits, that is Zip64
                setattr(entry, edit.pick(["header_offset", "file_size", "compress_size"]), 2 ** edit.below(65) - 1)
    return edit.bytes(buffer.getvalue())


def bundle(edit: Editor) -> None:
    (path := folder / "fuzzed.bundle").write_bytes(zipped(edit, edited_bundle(edit)))
    got = Bundle.read(path)
    features = np.concatenate([member.test_output for member in got.members])
    for space, head in ((got.space, got.head), (got.scope.modality_space, got.scope.modality)):
        if head:
            assert np.isfinite(Voter(space, head).probabilities(features)).all()
            assert len(head.referred) == len(head.unproven_referred) == len(names.distinct(head.classes))
    listing, parts = got.pack()
    assert Bundle.unpack(listing, parts.get).trunks == got.trunks


def release_file(edit: Editor) -> None:
    listing = (entries := edited_bundle(edit))["manifest.json"]
    entries[carrying.ANNOUNCEMENT] = edit.bytes(signing.sign(m.Release(1, digest(listing), len(listing), 1), KEY))
    with store.transaction():
        store.query("DELETE FROM parts")
        carrying.read(io.BytesIO(zipped(edit, entries)), lambda data: signing.verify(data, m.Release, PUBLIC), store)
        store.bundle(digest(listing))


def edited(edit: Editor, payload: bytes, form=JSON) -> bytes:
    return edit.bytes(form.encode(edit.tree(form.decode(payload))))


def message(edit: Editor) -> None:
    kind = type(valid := edit.pick([*FROM_HOST, *FROM_DEVICE, *UNSIGNED]))
    form = PACKED if kind is m.Chunk else JSON
    body = edited(edit, form.encode(valid), form)
    if valid in UNSIGNED:
        got = m.decode(body, kind, packed=form is PACKED)
    else:
        subject = TOPIC if valid in FROM_DEVICE else f"dermedge/v1/{kind.__name__.lower()}"
        signature = KEY.sign(f"{subject}\n".encode() + body).hex()
        envelope = edit.tree({"signature": signature, "key": PUBLIC, "successions": [JSON.decode(SUCCESSION)]})
        payload = edit.bytes(JSON.encode(envelope)[:-1] + b',"body":' + body + b"}")
        if valid in FROM_DEVICE:
            got = signing.verify_device(payload, kind, TOPIC)[0]
        else:
            got = signing.verify(payload, kind, signing.public_hex(edit.pick([KEY, OLD_KEY])))
        assert got == m.decode(body, kind), "something else than what was signed got through"
    assert m.decode(form.encode(got), kind, packed=form is PACKED) == got


def update(edit: Editor) -> None:
    """As the host takes one: from pieces or whole, and then its signature."""
    payload = edited(edit, edit.pick(UPDATES), PACKED)
    if edit.below(4) < 3:
        payload = signing.sign_update(payload, bytes(edit.pick([9, 9, 9, 81_000])), KEY, TOPIC)
        payload = edit.bytes(payload)
    if edit.below(4) == 3:
        assembler, cut = pieces.Assembler(), sorted(pieces.cut(payload))
        sent = [edited(edit, edit.pick(cut), PACKED) for _ in edit.times() if cut] + cut
        wholes = [assembler.add("d", m.decode(piece, m.Piece, packed=True)) for piece in sent]
        assert set(wholes) - {None} == {payload} or not payload
    got = Update.decode(payload)
    assert signing.signer_of(payload, TOPIC).key in (PUBLIC, None)
    assert all(np.isfinite(row).all() for row in [*got.weights.values(), *(mean for _, mean in got.sums.values())])


def serial(edit: Editor) -> None:
    """Lines with right checksums, and noise. However the bytes are cut, the lines are the same."""
    talk, session, stream, heard, pressed = protocol.Conversation(), "none", b"", [], set()
    for _ in range(1 + edit.below(24)):
        words = edit.pick(LINES).format(session).split(" ")
        for _ in edit.times():
            words[edit.below(len(words))] = edit.pick(["", "0", "-1", "²", "*", "$", edit.pick("9a") * edit.below(80)])
        stream += (data := edit.bytes(protocol.encode(edit.bytes(" ".join(words).encode()).decode("latin-1"))))
        at = edit.below(len(data) + 1)
        for line in talk.lines(data[:at]) + talk.lines(data[at:]):
            heard.append(line)
            reply, button = talk.answer(line, "SHOW IDLE")
            if reply:
                assert len(sent := protocol.encode(reply)) <= protocol.MAX_LINE, reply
                assert protocol.Conversation().lines(sent) == [reply]
                session = reply.removeprefix("SESSION ") if reply.startswith("SESSION") else session
            if button:
                _, own, number, _ = line.split(" ")
                assert (own, int(number)) not in pressed
                pressed.add((own, int(number)))
    assert protocol.Conversation().lines(stream) == heard


def attempt(data: bytes) -> None:
    try:
        PARSERS[parser](Editor(data))
        outcomes["read"] += 1
    except (BundleError, MessageError) as error:
        text = str(error).replace(str(folder), "")
        assert 0 < len(text) <= MAX_REFUSAL and text.isprintable(), f"an unclear refusal: {text[:300]!r}"
        outcomes["refused"] += 1
    if outcomes.total() % 100 == 0:  # libFuzzer ends the process without a word to Python
        print("outcomes:", outcomes["read"], outcomes["refused"], file=sys.stderr)


def campaign(parser: str, seconds: str) -> dict[str, int]:
    options = f"-max_total_time={seconds}", "-seed=1", "-max_len=400", "-len_control=0", "-print_final_stats=1"
    with (log := folder / f"{parser}.log").open("w") as output:
        failed = subprocess.run([sys.executable, __file__, folder, parser, *options], stdout=output, stderr=output)
    text = log.read_text(errors="replace")
    patterns = {"inputs": r"executed_units: +(\d+)", "read": r"outcomes: (\d+)", "peak MB": r"peak_rss_mb: +(\d+)"}
    found = {key: int(["0", *re.findall(pattern, text)][-1]) for key, pattern in patterns.items()}
    return found | {"faults": int(failed.returncode != 0)}


PARSERS = {own.__name__: own for own in (bundle, release_file, message, update, serial)}
folder, (parser, *rest) = Path(sys.argv[1]), sys.argv[2:] or ["60"]
folder.mkdir(parents=True, exist_ok=True)
if parser not in PARSERS:
    results = {name: campaign(name, seconds=parser) for name in PARSERS}
    from common import conclude, show  # only now: it loads torch, and a child inherits its parent's peak memory

    show(results, *results["bundle"])
    conclude(*((f"faults in {folder / name}.log", own["faults"], "<=", 0) for name, own in results.items()))

BUNDLES = valid_bundle(None, SHRINKAGE), valid_bundle(16, SHRINKAGE), valid_bundle(8, 0.75)
small, large = (
    Update(STORE, 4, 1, HASH, 2, {"MEL": (5, np.ones(width)), "é": (9, np.ones(width))}, {"MEL": np.ones(width + 1)})
    for width in (20, 30_000)
)
UPDATES = small.encode(), small.encode(), small.encode(3, 0.5), small.encode(2, 0.05), large.encode()
store = database.Database(folder / "fuzzed.sqlite", Path(database.__file__).with_name("schemas"))
outcomes = Counter()
warnings.simplefilter("error")
resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE, MAX_ADDRESS_SPACE))
caps = f"-rss_limit_mb={MAX_MEGABYTES}", f"-timeout={MAX_SECONDS}", f"-artifact_prefix={folder / parser}-"
atheris.Setup([sys.argv[0], *caps, *rest], attempt)
atheris.Fuzz()
