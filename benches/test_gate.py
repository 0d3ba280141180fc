"""How often the gate fails equally good models, and how often it catches a planted rise in MSE."""

import os
from functools import partial
from pathlib import Path

import pytest

from benches import gate_trials

DATA = Path(os.environ.get("COHERCAST_DATA", ""))
TOURISM = {"name": "Tourism", "kind": "quarterly", "season": 4}

# Each scenario, and the rise that is planted in it.
CASES = {
    "1,428 monthly M3 series, one cutoff": (gate_trials.many_series, 0.03),
    "427 quarterly tourism series, one cutoff": (partial(gate_trials.many_series, **TOURISM), 0.05),
    "M3, retrained seeds, five baselines": (gate_trials.seeds, 0.1),
    "Tourism, retrained seeds, five baselines": (partial(gate_trials.seeds, **TOURISM), 0.25),
    "German prices, a random DNN each day": (partial(gate_trials.prices, path=DATA / "prices_de.csv.gz"), 0.1),
    "Nordic prices, a random DNN each day": (partial(gate_trials.prices, path=DATA / "prices_np.csv.gz"), 0.1),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, timed, report):
    if "prices" in name and not os.environ.get("COHERCAST_DATA"):
        pytest.skip("COHERCAST_DATA does not name the folder of public data sets")
    (scenario, rise), trials = CASES[name], 200 if timed else 2
    false_alarms, caught = (gate_trials.failures(scenario, planted, trials) for planted in (0.0, rise))
    if timed:
        rates = {"False alarms": f"{false_alarms:.1%}", "Planted rise": f"{rise:.0%}", "Caught": f"{caught:.1%}"}
        report("The gate, over 200 trials", Case=name, **rates)
        assert false_alarms <= 0.08  # 5%, and two standard errors of 200 trials
        assert caught >= 0.8
