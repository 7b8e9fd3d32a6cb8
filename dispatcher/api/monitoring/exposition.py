"""Metric families, in Prometheus's text format and as JSON.

prometheus_client's own writer adds `_total` to counters, and has no quantiles; the dashboards
made for Arvados need the names as they are.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from prometheus_client.utils import floatToGoString
from typing_extensions import TypeAliasType, TypedDict

from dispatcher.api.replies import Json
from dispatcher.model.stats import Family, Samples

QUANTILES = (0.5, 0.9, 0.95, 0.99)
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_JsonKind = Literal["GAUGE", "COUNTER", "SUMMARY"]
_JSON_KINDS: dict[str, _JsonKind] = {"gauge": "GAUGE", "counter": "COUNTER", "summary": "SUMMARY"}


class MetricFamilyJson(TypedDict):
    """Each metric is in the JSON form of Prometheus's protobuf message, Metric."""

    name: str
    help: str
    type: _JsonKind
    metric: list[Json]


MetricFamiliesJson = TypeAliasType("MetricFamiliesJson", list[MetricFamilyJson])


def as_text(families: Iterable[Family]) -> str:
    lines = []
    for family in families:
        name = family.name
        lines += [f"# HELP {name} {family.help}", f"# TYPE {name} {family.kind}"]
        for labels, value in family.series():
            if isinstance(value, Samples):
                for rank, quantile in _quantiles(value):
                    lines.append(_line(name, {**labels, "quantile": str(rank)}, quantile))
                lines.append(_line(f"{name}_sum", labels, value.total))
                lines.append(_line(f"{name}_count", labels, value.count))
            else:
                lines.append(_line(name, labels, value))
    return "\n".join(lines) + "\n"


def as_json(families: Iterable[Family]) -> MetricFamiliesJson:
    """Protobuf's JSON form of MetricFamily, where 64-bit counts and NaN are strings."""
    return [
        {
            "name": family.name,
            "help": family.help,
            "type": _JSON_KINDS[family.kind],
            "metric": [_metric(family.kind, labels, value) for labels, value in family.series()],
        }
        for family in families
        if family.values
    ]


def _line(name: str, labels: Mapping[str, str], value: float) -> str:
    pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
    number: str = floatToGoString(value)  # type: ignore[no-untyped-call]
    return f"{name}{{{pairs}}} {number}" if pairs else f"{name} {number}"


def _metric(kind: str, labels: Mapping[str, str], value: float | Samples) -> Json:
    pairs = [{"name": key, "value": text} for key, text in labels.items()]
    metric: Json = {"label": pairs} if pairs else {}
    if not isinstance(value, Samples):
        return {**metric, kind: {"value": value}}
    quantiles = [
        {"quantile": rank, "value": "NaN" if math.isnan(quantile) else quantile}
        for rank, quantile in _quantiles(value)
    ]
    summary = {"sampleCount": str(value.count), "sampleSum": value.total, "quantile": quantiles}
    return {**metric, kind: summary}


def _quantiles(samples: Samples) -> list[tuple[float, float]]:
    ordered = sorted(samples.recent) or [math.nan]
    return [(rank, ordered[math.ceil(rank * len(ordered)) - 1]) for rank in QUANTILES]
