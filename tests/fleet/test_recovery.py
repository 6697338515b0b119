"""Restored devices and hosts, new cards and shared names, with real processes on a strict Mosquitto."""

import shutil
from contextlib import closing

from dermedge.fleet.messages import Release
from dermedge.fleet.signing import verify
from dermedge.fleet.update import Update
from dermedge.store.cases import open_database
from dermedge_host.fleet.publishing import publish
from fleets import label, one_member, serving, settled
from support import eventually


def start(fleet, bundle):
    fleet.ask(lambda state: publish(state, one_member(bundle, 0), []))
    serving(device := fleet.device("a"), 1)
    numbers = list(label(device, "even", 10, "p", 100))
    settled(fleet, device)
    return device, numbers


def known(fleet):
    return fleet.ask(lambda state: state.devices()[0])


def test_a_restored_device_erases_again_before_it_sends_and_a_new_card_waits_for_the_operator(
    strict_fleet, bundle, tmp_path
):
    fleet = strict_fleet
    device, numbers = start(fleet, bundle)
    device.kill()
    shutil.copytree(device.state, tmp_path / "backup")
    device.start()
    device.client.erase(numbers[0])
    eventually(lambda: known(fleet)["patients"] == {"even": 5})
    settled(fleet, device)
    device.kill()
    last, heard = known(fleet)["update"], len(fleet.heard("a/update"))
    shutil.copy(tmp_path / "backup/device.sqlite", device.state)
    with closing(open_database(device.state)) as db:
        db.set(restored=True)
    device.start()
    eventually(lambda: known(fleet)["update"] > last)
    assert sorted(case["number"] for case in device.client.cases()) == numbers[1:]
    assert {Update.decode(own).sums["even"][0] for own in fleet.heard("a/update")[heard:]} == {5}

    device.kill()
    serving(card := fleet.device("a", folder="new-card"), 1)
    label(card, "dotted", 5, "q", 200)
    assert "forget a" in eventually(lambda: card.client.status()["fleet"]["refusal"])
    assert (known(fleet)["patients"], "a second device" in known(fleet)["problem"]) == ({"even": 5}, True)
    fleet.operator("forget", "a")
    eventually(lambda: fleet.ask(lambda state: [own["patients"] for own in state.devices()]) == [{"dotted": 5}])


def test_a_restored_host_announces_nothing_old_and_a_cloned_card_is_noticed(strict_fleet, bundle, tmp_path):
    fleet = strict_fleet
    device, numbers = start(fleet, bundle)
    fleet.host.stop()
    shutil.copytree(fleet.folder, tmp_path / "backup")
    fleet.host.start()
    device.client.erase(numbers[0])
    eventually(lambda: known(fleet)["patients"] == {"even": 5})
    highest = settled(fleet, device)["number"]
    fleet.host.kill()
    shutil.copytree(tmp_path / "backup", fleet.folder, dirs_exist_ok=True)
    fleet.ask(lambda state: state.db.set(restored=True))
    heard = len(fleet.heard("/release"))
    fleet.host.start()
    serving(device, highest + 1)
    settled(fleet, device)
    assert min(verify(own, Release, fleet.key).number for own in fleet.heard("/release")[heard:]) > highest
    since = [own for own in fleet.ask(lambda state: state.releases(99)) if own["number"] > highest]
    assert {source["patients"] for own in since for source in own["sources"].values()} == {5}

    shutil.copytree(device.state, tmp_path / "clone/state")
    fleet.device("a", folder="clone")
    assert "two running devices" in eventually(lambda: known(fleet)["problem"])
