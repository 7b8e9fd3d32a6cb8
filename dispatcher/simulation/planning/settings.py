"""The config for a replay: the user's own, with a catalog's types and with `KEY=VALUE` changes."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from dispatcher.config.clouds import path_of
from dispatcher.config.load import load_config, parse_config
from dispatcher.config.schema import ClusterSettings, Config
from dispatcher.config.sections.cloud import STATIC
from dispatcher.config.sections.users import UserSettings
from dispatcher.config.validation import KeyPath, keys_of, suggestion
from dispatcher.config.yaml_text import load_text_scalars
from dispatcher.model.errors import InvalidInput
from dispatcher.model.instance_type import DEFAULT_CLOUD

CATALOG_CLOUD = "catalog"
"""Sells the catalog's types beside a config that has only static hosts."""

_ANY_NAME = "*"
_NEXT_CHANGE = re.compile(r",\s*(?=[\w.-]+\s*=)")


class Settings:
    """Changes go into the config as it was written, so they pass the same checks as a file."""

    def __init__(self, path: Path | None, catalog: Mapping[str, Mapping[str, Any]] | None) -> None:
        self._loaded = load_config(path)
        data = load_text_scalars(path.read_bytes(), str(path)).data if path else None
        self._data: dict[str, Any] = dict(data or {})
        self._above = ("Clusters", self._loaded.cluster_id) if "Clusters" in self._data else ()
        self._clouds = list(self._loaded.clouds)
        self._types = list(self._loaded.instance_types)
        if catalog is not None:
            self._sell(catalog)

    def change(self, changes: str, option: str) -> None:
        """For every config that follows."""
        self._data = self._changed(changes, option)[0]

    def config(self, changes: str = "", option: str = "--config") -> Config:
        """`changes` is `KEY=VALUE`, or several with commas between them."""
        return self._changed(changes, option)[1]

    def _changed(self, changes: str, option: str) -> tuple[dict[str, Any], Config]:
        data = copy.deepcopy(self._data)
        try:
            for change in filter(None, _NEXT_CHANGE.split(changes)):
                key, _, value = (part.strip() for part in change.partition("="))
                if not (key and value):
                    raise InvalidInput("write KEY=VALUE, such as Policy=plain")
                for path in self._paths(key):
                    _put(data, (*self._above, *path), value)
            return data, parse_config(data, self._loaded.base_dir)
        except InvalidInput as error:
            raise InvalidInput(*(f"{option}: {problem}" for problem in error.problems)) from None

    def _sell(self, catalog: Mapping[str, Mapping[str, Any]]) -> None:
        """The catalog takes the place of all that is for sale. Static hosts stay."""
        loaded = self._loaded
        cloud = next((n for n, c in loaded.clouds.items() if c.driver != STATIC), None)
        if cloud is None:
            cloud = CATALOG_CLOUD
            self._clouds.append(cloud)
            _put(self._data, (*self._above, *path_of(cloud), "Driver"), "simulated")
        body = (self._data["Clusters"][loaded.cluster_id] or {}) if self._above else self._data
        types = {name: {**entry, "Cloud": cloud} for name, entry in catalog.items()} | {
            name: {**body["InstanceTypes"][name], "Cloud": kind.cloud}
            for name, kind in loaded.types.items()
            if kind.owned
        }
        self._types = list(types)
        _put(self._data, (*self._above, "InstanceTypes"), types)

    def _paths(self, key: str) -> list[KeyPath]:
        """A key is the end of a path. One that every cloud or type has is set in each of them."""
        paths = [path for pattern in _patterns(ClusterSettings) for path in self._named(pattern)]
        endings: dict[str, list[KeyPath]] = {}
        for path in paths:
            for start in range(len(path)):
                endings.setdefault(".".join(map(str, path[start:])), []).append(path)
        found = next((v for k, v in endings.items() if k.casefold() == key.casefold()), None)
        if found is None:
            alike = [ending for ending in endings if ending.count(".") == key.count(".")]
            raise InvalidInput(f"{key}: unknown key{suggestion(key, alike)}")
        cloud_paths = [path_of(cloud) for cloud in self._clouds]
        homes = {
            "" if path[:-1] in cloud_paths else path[0] == "InstanceTypes" or path: path
            for path in found
        }
        if len(homes) > 1:
            choices = " or ".join(".".join(map(str, path)) for path in homes.values())
            raise InvalidInput(f"{key}: is in several places; write {choices}")
        return found

    def _named(self, pattern: KeyPath) -> list[KeyPath]:
        if pattern[:2] == path_of(DEFAULT_CLOUD) and DEFAULT_CLOUD not in self._clouds:
            return []
        if _ANY_NAME not in pattern:
            return [pattern]
        at = pattern.index(_ANY_NAME)
        names: Mapping[str | int, Sequence[str]] = {
            "InstanceTypes": self._types,
            "Users": list(self._loaded.dispatch.users),
            "Clouds": [cloud for cloud in self._clouds if cloud != DEFAULT_CLOUD],
        }
        return [(*pattern[:at], n, *pattern[at + 1 :]) for n in names.get(pattern[at - 1], ())]


def with_users(config: Config, names: Collection[str]) -> Config:
    """Those that the config lacks get a share of 1."""
    if not any(names):
        raise InvalidInput("--fair-share: no task has a user; give the trace a `user` column")
    users = {name: UserSettings() for name in sorted(names) if name} | config.dispatch.users
    dispatch = config.dispatch.model_copy(update={"users": users})
    return config.model_copy(update={"dispatch": dispatch})


def _patterns(model: type[BaseModel]) -> Iterator[KeyPath]:
    for key, annotation in keys_of(model).items():
        steps: KeyPath = (key,)
        if get_origin(annotation) is dict:
            steps, annotation = (key, _ANY_NAME), get_args(annotation)[-1]
        if isinstance(annotation, type(BaseModel)):
            yield from ((*steps, *below) for below in _patterns(annotation))
        else:
            yield steps


def _put(data: dict[Any, Any], path: KeyPath, value: object) -> None:
    for step in path[:-1]:
        # A copy, since a YAML alias may share the section with another.
        data[step] = data = dict(data.get(step) or {})
    data[path[-1]] = value
