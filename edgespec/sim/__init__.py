"""The simulator: the real verifier and devices, in virtual time. The names here are public; see docs/reference/simulator.md."""

from edgespec.sim.results import Result
from edgespec.sim.studies.plots import plot
from edgespec.sim.studies.study import Study, load
from edgespec.sim.studies.sweeps import run, sweep

__all__ = ["Result", "Study", "load", "plot", "run", "sweep"]
