"""Notes where the figures of each profile come from. A study stores this, since the profiles' files may not last."""

from collections.abc import Iterable
from typing import NamedTuple

from edgespec.sim.experiment import Experiment


class ProfileSource(NamedTuple):
    """A scenario's key, the profile that it names, and that profile's `source`."""

    key: str
    profile: str
    source: str

    @property
    def is_estimated(self) -> bool:
        return self.source.strip().lower().startswith("estimate")


def profile_sources(experiments: Iterable[Experiment]) -> list[ProfileSource]:
    """Returns each distinct use of a profile in these experiments."""
    sources = []
    for experiment in experiments:
        server = experiment.scenario.server
        sources.append(ProfileSource("server.profile", server.profile, experiment.server.source))
        if server.draft_profile and experiment.server_drafter:
            source = experiment.server_drafter.source
            sources.append(ProfileSource("server.draft_profile", server.draft_profile, source))
        for name, group in experiment.scenario.devices.items():
            sources.append(ProfileSource(f"devices.{name}.profile", group.profile, experiment.profiles[name].source))
    return list(dict.fromkeys(sources))
