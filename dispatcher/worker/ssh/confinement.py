"""The fields of a start request that tell the engine how to confine a container."""

from dispatcher.config.sections.dispatch import DispatchSettings
from dispatcher.model.container import Spec


def describe_confinement(spec: Spec, owner: str, settings: DispatchSettings) -> dict[str, object]:
    fields: dict[str, object] = {}
    if spec.network != "default" or spec.ulimits:
        fields.update(network=spec.network, ulimits=dict(spec.ulimits))
    if spec.ports:
        fields.update(ports=spec.ports, port_address=str(settings.port_address))
    if spec.inactivity_s:
        fields.update(inactivity_s=spec.inactivity_s)
    if spec.resources.gpus or any(step.image for step in spec.steps):
        fields.update(
            pids_max=settings.max_processes,
            mounts=[
                [m.source, m.place, m.read_only] for m in settings.mounts if m.is_open_to(owner)
            ],
            engine_environment=settings.engine_environment,
            broken_node_hook=settings.broken_node_hook,
            enforce_limits=settings.enforce_limits,
        )
    return fields
