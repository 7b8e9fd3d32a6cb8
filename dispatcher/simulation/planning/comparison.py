"""One replay for each of the settings that are compared, and one more of each on spot."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from dispatcher.config.schema import Config
from dispatcher.simulation.planning.figures import Figures, figures_of
from dispatcher.simulation.replay import Saving, Schedule, Task, replay


@dataclass(frozen=True, slots=True)
class Trial:
    label: str
    schedule: Schedule
    figures: Figures
    spot_saving: float | None = None
    """Against the same settings on demand. Only a trial on spot has one."""


def compare(
    tasks: Sequence[Task],
    configs: Mapping[str, Config],
    *,
    boot_s: float,
    spot_life_s: float | None,
    saving: Saving | None,
    seed: int,
    on_progress: Callable[[str, int], None],
) -> list[Trial]:
    def trial(label: str, config: Config, preemptible: bool | None) -> Trial:
        work = (
            tasks if preemptible is None else [replace(t, preemptible=preemptible) for t in tasks]
        )
        on_progress(label, 0)
        schedule = replay(
            work,
            config,
            boot_s=boot_s,
            spot_life_s=spot_life_s or math.inf,
            saving=saving if preemptible else None,
            seed=seed,
            on_finished=lambda count: on_progress(label, count),
        )
        return Trial(label, schedule, figures_of(work, schedule))

    trials = []
    for label, config in configs.items():
        trials.append(on_demand := trial(label, config, None if spot_life_s is None else False))
        if spot_life_s is not None:
            spot = trial(f"{label} + spot", config, True)
            trials.append(replace(spot, spot_saving=on_demand.figures.cost - spot.figures.cost))
    return trials
