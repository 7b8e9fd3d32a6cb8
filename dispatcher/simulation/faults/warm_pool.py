"""Some seeds keep a pool warm until their work is done, so it must starve none of that work."""

from dataclasses import replace

from dispatcher.config.schema import Config
from dispatcher.config.sections.environments import EnvironmentSettings
from dispatcher.model.container import Spec

NAME = "quick"
EVERY_NTH_SEED = 4


def for_seed(config: Config, seed: int) -> Config:
    if seed % EVERY_NTH_SEED:
        return config
    warm = EnvironmentSettings.model_validate({"Warm": 1 + seed // EVERY_NTH_SEED % 5})
    return _with(config, {NAME: warm})


def removed(config: Config) -> Config:
    return _with(config, {}) if config.dispatch.environments else config


def joined(spec: Spec, config: Config) -> Spec:
    environment = config.dispatch.environments.get(NAME)
    fits = environment and environment.resources == spec.resources
    return replace(spec, environment=NAME) if fits else spec


def _with(config: Config, environments: dict[str, EnvironmentSettings]) -> Config:
    dispatch = config.dispatch.model_copy(update={"environments": environments})
    return config.model_copy(update={"dispatch": dispatch})
