"""Commands that talk to the running daemon."""

from typing import TYPE_CHECKING

from dermedge import config
from dermedge.cli.output import complain, describe
from dermedge.commands import Args, print_json
from dermedge.errors import DermedgeError, LabelError
from dermedge.settings import load
from dermedge.tables import table

if TYPE_CHECKING:
    from dermedge.console.client import Client


def capture(args: Args) -> int:
    """capture, classify and store a case"""
    client, failed, fresh = _client(args), False, args.next_patient
    for file in args.files or [None]:
        try:
            image = file and file.read_bytes()
            case = client.capture(
                image, file=file and file.name, patient=args.patient, lesion=args.lesion, next_patient=fresh
            )
        except (DermedgeError, OSError) as error:
            failed = complain(f"{file}: {getattr(error, 'strerror', error)}" if file else str(error))
            continue
        fresh = False
        failed |= case["verdict"]["status"].startswith("error")
        print_json(case) if args.json else print(f"case {case['number']}  {describe(case['verdict'])}")
    return int(failed)


def label(args: Args) -> None:
    """give, correct or remove a case's label"""
    if args.clear + args.undo + (args.label is not None) != 1:
        raise LabelError("give either a label or --clear or --undo")
    more = {key: vars(args)[key] for key in ("new_class", "patient", "lesion", "basis", "labeller")}
    case = _client(args).undo(args.case) if args.undo else _client(args).label(args.case, args.label, **more)
    print_json(case) if args.json else print(f"case {case['number']}  {case['label'] or 'no label'}")


def pathology(args: Args) -> None:
    """label cases from a CSV of histopathology results"""
    answer = _client(args).pathology(args.file.read_bytes())
    print_json(answer) if args.json else print(f"labelled {len(answer['labelled'])} cases")


def export(args: Args) -> None:
    """write the cases to a folder, for training or as DICOM"""
    from dermedge.export import unpack

    with _client(args).export(dicom=args.dicom, identified=args.identified) as archive:
        count = unpack(archive, args.folder)
    print_json({"images": count}) if args.json else print(f"wrote {count} images to {args.folder}")


def erase(args: Args) -> None:
    """erase a case, with its image and all that was learned from it"""
    answer = _client(args).erase(args.case)
    print_json(answer) if args.json else print(f"case {args.case} erased")


def cases(args: Args) -> None:
    """list cases, newest first"""
    found = _client(args).cases(limit=args.limit, only=args.only, search=args.search, label=args.label)
    if args.json:
        for case in found:
            print_json(case)
        return
    rows = [("case", "captured", "exam", "patient", "lesion", "file", "verdict", "label", "use")]
    for case in found:
        use = f"group {case['sealed_group']}" if case["sealed_group"] else "held back" if case["held_back"] else "local"
        use = "provisional" if case["provisional"] else use
        use = use if case["sealed_group"] or case["verdict"]["status"] == "ok" else "declined"
        facts = [case[key] for key in ("number", "captured_at", "examination", "patient", "lesion", "file")]
        rows.append((*facts, describe(case["verdict"]), case["label"], case["label"] and use))  # type: ignore[arg-type]
    print(table(rows))


def status(args: Args) -> None:
    """show what the daemon is serving, learning and sending"""
    state = _client(args).status()
    if args.json:
        return print_json(state)
    learning, fleet = state["learning"], state["fleet"]
    model = f"release {state['release']}" if state["release"] else "the configured bundle"
    rows = [
        ("serving", f"{model}, on {state['back_end']}" if state["ready"] else "nothing: waiting for a release"),
        ("classes", ", ".join(state["classes"]) or None),
        ("source", state["source"]),
        ("cases", f"{state['cases']}, of which {sum(state['labels'].values())} labelled"),
        ("learning", "due" if learning["busy"] else learning["outcome"] or "no labels to learn from"),
    ]
    if modes := [mode for mode, on in state["study"].items() if on]:
        rows.append(("study", " and ".join(modes)))
    if state["drift"]:
        meanings = {"inputs": "recent images differ from earlier ones", "errors": "more verdicts are being corrected"}
        rows.append(("drift", "; ".join(meanings[kind] for kind in state["drift"])))
    if state["proposals"]:
        rows.append(("proposals", f"{state['proposals']} wait in `dermedge proposals`"))
    if fleet:
        sent = f"{fleet['update']} waits for the host" if fleet["outbox_bytes"] else f"{fleet['update']} is confirmed"
        needed = ", ".join(f"{name} needs {count}" for name, count in fleet["patients_needed"].items() if count)
        rows += [
            ("fleet", f"device {fleet['device']}, {fleet['link']}"),
            ("groups", f"{fleet['sealed_groups']} sealed" + (f"; of further patients, {needed}" if needed else "")),
            ("update", f"refused: {fleet['refusal']}" if fleet["refusal"] else sent if fleet["update"] else "none yet"),
        ]
    print(table([*rows, *(("problem", problem) for problem in state["problems"])]))


def proposals(args: Args) -> None:
    """list groups of doubtful and corrected cases that may be a new class"""
    found = _client(args).proposals(args.refresh)
    if args.json:
        for proposal in found:
            print_json(proposal)
        return
    rows = [
        (own["number"], own["kind"], own["provisional_label"] or own["known_as"], len(own["cases"]), _few(own["cases"]))
        for own in found
    ]
    header = ("proposal", "kind", "class", "cases", "most typical first")
    print(table([header, *rows]) if rows else "no proposals; --refresh groups the doubtful cases so far")


def name(args: Args) -> None:
    """label the cases of one or more proposals at once"""
    answer = _client(args).name(args.proposals, args.label, new_class=args.new_class, left_out=args.left_out)
    print_json(answer) if args.json else print(f"labelled {len(answer['labelled'])} cases that had no person's label")


def dismiss(args: Args) -> None:
    """close a proposal without labelling its cases"""
    answer = _client(args).dismiss(args.proposal)
    print_json(answer) if args.json else print(f"proposal {args.proposal} dismissed")


def _few(numbers: list[int]) -> str:
    return " ".join(map(str, numbers[:12])) + " ..." * (len(numbers) > 12)


def _client(args: Args) -> "Client":
    from dermedge.console.client import Client

    return Client(load(config.Config, args.config, {"port": args.port}).port)
