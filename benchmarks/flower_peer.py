"""Flower's side of benchmarks/flower.py. It runs in an environment of its own, with only Flower and NumPy.

Usage: flower_peer.py tune FOLDER SPACE | server FOLDER SPACE PORT | client FOLDER SPACE PORT SITE
"""

import json
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAdam, FedAvg, FedProx

MAX_ROUNDS = 30
BATCH = 32
DECAY = 0.1  # against rows of about unit variance


class Clinic(NumPyClient):
    """A softmax head by SGD, each class weighted by its rarity in the whole fleet or in this clinic."""

    def __init__(self, rows, labels, all_labels, setting):
        self.rows, self.setting, self.rng = rows, setting, np.random.default_rng(0)
        self.truth = np.eye(all_labels.max() + 1, dtype=np.float32)[labels]
        counted = all_labels if setting["rarity"] == "fleet" else labels
        self.shares = (1 / np.bincount(counted)[labels] * len(counted) / len(set(counted))).astype(np.float32)

    def fit(self, parameters, config):
        start, weights = parameters[0], parameters[0].astype(np.float32)
        for batch in (
            np.array_split(self.rng.permutation(len(self.rows)), -(-len(self.rows) // BATCH)) * self.setting["epochs"]
        ):
            logits = (rows := self.rows[batch]) @ weights.T
            raised = np.exp(logits - logits.max(axis=1, keepdims=True))
            errors = (raised / raised.sum(axis=1, keepdims=True) - self.truth[batch]) * self.shares[batch, None]
            gradient = errors.T @ rows / len(batch) + DECAY * weights + config.get("proximal_mu", 0) * (weights - start)
            weights -= self.setting["rate"] * gradient
        return [weights], len(self.rows), {}


def strategy(setting, start, **options):
    options |= {"initial_parameters": ndarrays_to_parameters([start]), "fraction_evaluate": 0}
    options["fit_metrics_aggregation_fn"] = lambda _: {}
    kind = {"FedAvg": FedAvg, "FedProx": FedProx, "FedAdam": FedAdam}[setting["strategy"]]
    return kind(**setting["options"], **options)


def trial(setting, data, tested):
    """The held-out rows' guesses after each round."""
    rows, labels, sites, weights = data["rows"], data["labels"], data["sites"], data["start"]
    own = [~tested & (sites == site) for site in np.unique(sites)]
    clinics, server = [Clinic(rows[m], labels[m], labels[~tested], setting) for m in own], strategy(setting, weights)
    for number in range(1, MAX_ROUNDS + 1):
        fits = (clinic.fit([weights], setting["options"]) for clinic in clinics)
        results = [(None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(w), n, {})) for w, n, _ in fits]
        weights = parameters_to_ndarrays(server.aggregate_fit(number, results, [])[0])[0]
        yield (rows[tested] @ weights.T.astype(np.float32)).argmax(axis=1)


def tune(data):
    """The setting that reaches the goal in the fewest rounds of cross-validation, or else comes nearest."""
    kinds = [("FedAvg", {}), *(("FedProx", {"proximal_mu": mu}) for mu in (3, 30))]
    kinds += [("FedAdam", {"eta": eta, "tau": 1e-4}) for eta in (1e-3, 3e-3)]
    folds = [data["folds"] == fold for fold in np.unique(data["folds"])]
    truth, best = np.concatenate([data["labels"][fold] for fold in folds]), (MAX_ROUNDS + 1, 0)
    for (rate, epochs), rarity, (name, options) in product(
        [(3e-3, 1), (1e-2, 1), (3e-2, 1), (1e-3, 1), (3e-3, 4)], ("fleet", "clinic"), kinds
    ):
        setting = {"strategy": name, "options": options, "rate": rate, "epochs": epochs, "rarity": rarity}
        peak, peak_at = 0, 0
        for number, guesses in enumerate(zip(*(trial(setting, data, fold) for fold in folds), strict=True), 1):
            score = np.mean(np.bincount(truth, np.concatenate(guesses) == truth) / np.bincount(truth))
            peak, peak_at = max((peak, peak_at), (score, number))
            if (rank := (number if score >= data["goal"] else MAX_ROUNDS + 1, -score)) < best:
                best, chosen = rank, setting | {"rounds in cross-validation": rank[0]}
            if number >= best[0] or number > peak_at + 4:
                break
        print(setting, f"{peak:.3f} in round {peak_at}; the goal is {data['goal']:.3f}", file=sys.stderr)
    return chosen


def serve(setting, data, port):
    """The time at which all clients were connected, and each round's time and weights."""
    manager, clients, history = SimpleClientManager(), len(set(data["sites"])), []

    def keep(number, parameters, _):
        manager.wait_for(clients)
        history.append((time.time(), parameters[0]))

    own = strategy(setting, data["start"], min_fit_clients=clients, min_available_clients=clients, evaluate_fn=keep)
    config = ServerConfig(num_rounds=MAX_ROUNDS)
    start_server(server_address=f"127.0.0.1:{port}", config=config, strategy=own, client_manager=manager)
    return zip(*history, strict=True)


role, folder, space, *rest = sys.argv[1:]
data, choice = dict(np.load(Path(folder, f"{space}.npz"))), Path(folder, f"{space}.json")
if role == "tune":
    choice.write_text(json.dumps(tune(data)))
elif role == "server":
    np.savez(Path(folder, f"{space}-rounds.npz"), *serve(json.loads(choice.read_text()), data, *rest))
else:
    own = data["sites"] == rest[1]
    clinic = Clinic(data["rows"][own], data["labels"][own], data["labels"], json.loads(choice.read_text()))
    start_client(server_address=f"127.0.0.1:{rest[0]}", client=clinic.to_client(), insecure=True)
