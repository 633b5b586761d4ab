"""The execution modes that `s1 verify` and `s1 bench` compare."""

import dataclasses

from s1_engine.core.settings import Settings


def graph_modes(settings: Settings, on_gpu: bool) -> dict[str, Settings]:
    """Returns the settings for each mode by its name, with eager first."""
    modes = {"eager": dataclasses.replace(settings, graph=False)}
    if on_gpu:
        modes["segmented"] = dataclasses.replace(settings, graph=True, graph_mode="segmented")
        modes["whole"] = dataclasses.replace(settings, graph=True, graph_mode="whole")
    return modes
