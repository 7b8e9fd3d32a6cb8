"""A running container's change of size: the intent is stored first, and then its outcome."""

from dispatcher.model.container import Attempt, Container, Resize, Span
from dispatcher.model.copies import changed


def begin(container: Container, attempt_id: str, resize: Resize) -> Container:
    attempt = container.open_attempt
    if attempt is None or attempt.id != attempt_id or attempt.resizing:
        return container
    return _with(container, changed(attempt, resizing=resize))


def end(container: Container, resize: Resize, applied: bool, now: float) -> Container:
    attempt = container.open_attempt
    if attempt is None or attempt.resizing != resize:
        return container
    attempt = changed(attempt, resizing=None)
    if not applied:
        return _with(container, attempt)
    last = attempt.spans()[-1]
    past = Span(last.start, max(now, last.start), last.share, last.price)
    attempt = changed(
        attempt,
        ram_bytes=resize.ram_bytes,
        cores=resize.cores,
        share=resize.share,
        price=resize.price,
        earlier=(*attempt.earlier, past),
    )
    resources = container.spec.resources._replace(
        centi_cpus=resize.centi_cpus, ram_bytes=resize.ram_bytes
    )
    spec = changed(container.spec, resources=resources, cpu_bind=bool(resize.cores))
    return changed(_with(container, attempt), spec=spec)


def with_sizes_of(opened: Attempt, finished: Attempt) -> Attempt:
    """The scheduler's copy of an attempt dates from before its resizes."""
    return changed(
        finished,
        cores=opened.cores,
        share=opened.share,
        price=opened.price,
        earlier=opened.earlier,
        resizing=None,
    )


def _with(container: Container, attempt: Attempt) -> Container:
    return changed(container, attempts=(*container.attempts[:-1], attempt))
