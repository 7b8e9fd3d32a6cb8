"""Checkpoints on a real dispatcher, with real runners on loopback."""

from test.support.polling import until

EVERY_SECOND = {"path": "ckpt", "every": 1}
RARELY = {"path": "ckpt", "every": "1h"}
COUNT = "n=$(($(cat ckpt 2>/dev/null || echo 0) + 1)); echo $n > ckpt; echo $n; "


def printed(site, container):
    numbers = range(1, len(container["attempts"]) + 1)
    logs = (site.client.log(container["uuid"], "stdout", attempt=n) for n in numbers)
    return [b"".join(log).decode().strip() for log in logs]


def checkpoint_of(site, uuid):
    return site.client.get(uuid)["checkpoint"]


def kept(site, uuid):
    return site.folder / "state/checkpoints" / uuid


def test_a_retry_resumes_and_a_success_deletes_what_the_dispatcher_kept(site):
    done = site.run(COUNT + "[ $n = 3 ]", checkpoint=RARELY, retries=5)
    assert printed(site, done) == ["1", "2", "3"]
    restored = done["checkpoint"]["restored"]
    assert (restored["container"], restored["attempt"]) == (done["uuid"], 2)
    until(lambda: not kept(site, done["uuid"]).exists())
