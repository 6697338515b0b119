"""Steps that tests of a running fleet share, and bundles with other trunks that cost nothing to make."""

from dataclasses import replace

from dermedge.learning.fitting import members
from support import eventually, jpeg, patients


def one_member(bundle, number):
    """Each member has a feature space of its own."""
    whitening, features, weights = list(members(bundle.space))[number]
    head = replace(bundle.head, means=bundle.head.means[:, features], weights=bundle.head.weights[:, weights])
    scope = replace(bundle.scope, max_distance=1e6)
    return replace(bundle, members=(bundle.members[number],), space=(whitening,), head=head, scope=scope)


def label(daemon, pattern, count, prefix, first_seed):
    """Label and learn. Returns the images by case number."""
    images = {}
    for seed, patient in enumerate(patients(prefix, count), first_seed):
        image = jpeg(pattern, seed, clinic=1)
        number = daemon.client.capture(image, patient=patient, lesion=f"{prefix}-lesion", file=f"{prefix}.jpg")[
            "number"
        ]
        daemon.client.label(number, pattern, new_class=True)
        images[number] = image
    daemon.client.learn()
    return images


def serving(daemon, number):
    return eventually(lambda: (daemon.client.status()["release"] or 0) >= number)


def settled(fleet, *daemons):
    """Wait until the latest release holds every device's latest update, and all serve it."""

    def done():
        release, states = fleet.ask(lambda state: state.releases(1)[0]), [daemon.client.status() for daemon in daemons]
        latest = {state["fleet"]["device"]: state["fleet"]["update"] for state in states if state["fleet"]["update"]}
        idle = all(
            s["release"] == release["number"] and not s["fleet"]["outbox_bytes"] and not s["learning"]["busy"]
            for s in states
        )
        busy = fleet.ask(lambda state: state.round_is_due or state.on_trial)
        return (
            idle
            and not busy
            and (release["updates"] == latest or not any(s["fleet"]["sealed_groups"] for s in states))
            and release
        )

    eventually(done)
    return eventually(done)
