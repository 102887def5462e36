"""A discrete-event simulator that runs the real verifier, drafting code and policies in virtual time.

A run passes through these modules in order:

    scenario.py      the settings, from a TOML file and overrides
    experiment.py    the scenario, with every file that it names loaded and checked
    simulation.py    builds the servers (site.py, virtual_time.py), the phones (phone.py, association.py) and their
                     links (radio/), and runs them on requests from workload.py, with logits from sources.py
    logs.py          what is noted meanwhile, with round_timer.py
    results.py       the tables that come out, with the percentiles of latency.py

studies/ runs many of these, and stores and plots them. The names that are exported here are public, and
docs/reference/simulator.md describes them.
"""

from edgespec.sim.results import Result
from edgespec.sim.studies.plots import plot
from edgespec.sim.studies.study import Study, load
from edgespec.sim.studies.sweeps import run, sweep

__all__ = ["Result", "Study", "load", "plot", "run", "sweep"]
