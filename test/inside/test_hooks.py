import pytest

from dispatcher.model.errors import InvalidInput
from test.inside.conftest import FOR_EVER, odd_sleep, sleepers
from test.support.polling import until


def hook(script, *arguments, **fields):
    return {"command": ["sh", "-c", script, *arguments], **fields}


def test_hooks_run_in_order_inside_the_container_past_an_optional_failure(site):
    hooks = {
        "after_start": [
            hook("sleep 0.1; echo 1$FROM_IMAGE >> order; exit 3"),
            hook("echo $N >> order; echo ready", mandatory=True),
        ],
        "before_stop": [hook("sleep 0.1; echo 3 >> order"), hook("echo 4 >> order")],
    }
    script = "trap 'cat order; exit' TERM; while :; do sleep 0.1; done"
    uuid = site.running(script, hooks=hooks, env={"N": "2"})
    until(lambda: b"ready" in site.log(uuid, "stderr"))
    site.client.cancel(uuid)
    assert site.ended(uuid)["outcome"] == "cancelled"
    assert site.log(uuid).split() == [b"up", b"1yes" if site.image else b"1", b"2", b"3", b"4"]
    assert b"hooks.after_start[0] ('sh') exited with 3" in site.log(uuid, "stderr")


def test_a_hook_that_times_out_is_ended_and_the_next_one_runs(site):
    seconds = odd_sleep()
    slow = hook("echo began; sleep $0; :", seconds, timeout=2 if site.image else 0.5)
    uuid = site.running(hooks={"after_start": [slow, hook("echo next")]})
    until(lambda: b"next" in site.log(uuid, "stderr"))
    assert b"ran past its timeout" in site.log(uuid, "stderr")
    until(lambda: not sleepers(seconds))
    assert site.client.get(uuid)["state"] == "Running"


@pytest.mark.parametrize(
    ("failing", "cause"),
    [
        (hook("exit 5"), "exited with 5"),
        ({"command": ["no-such-program"]}, "exited with 127"),
        (hook("sleep 600", timeout=0.1), "ran past its timeout of 0.1 s"),
    ],
)
def test_a_mandatory_hook_that_fails_aborts_the_container(plain, failing, cause):
    hooks = {"after_start": [failing | {"mandatory": True}, hook("echo next")]}
    uuid = plain.submit(FOR_EVER, hooks=hooks)
    ended = plain.ended(uuid)
    assert (ended["outcome"], len(ended["attempts"])) == ("start_failed", 1)
    assert ended["message"].startswith("hooks.after_start[0]") and cause in ended["message"]
    assert b"next" not in plain.log(uuid, "stderr")


def test_hooks_cannot_block_a_kill(plain):
    seconds = odd_sleep()
    stubborn = [hook("trap '' TERM; sleep $0; :", seconds, timeout="1h", mandatory=True)]
    uuid = plain.running(hooks={"after_start": stubborn, "before_stop": stubborn})
    until(lambda: sleepers(seconds))
    plain.client.cancel(uuid)
    [attempt] = plain.ended(uuid)["attempts"]
    assert attempt["outcome"] == "cancelled" and not sleepers(seconds)
    assert "hooks.before_stop did not finish" in attempt["message"]


def test_stop_hooks_run_at_a_timeout_but_not_after_the_commands_own_exit(plain):
    hooks = {"before_stop": [hook("echo bye; exit 1", mandatory=True), hook("echo more")]}
    late, done = plain.submit(FOR_EVER, hooks=hooks, timeout=0.2), plain.submit(":", hooks=hooks)
    assert (plain.ended(late)["outcome"], plain.ended(done)["outcome"]) == ("timeout", "exited")
    assert b"bye" in plain.log(late, "stderr") and b"more" not in plain.log(late, "stderr")
    assert plain.log(done, "stderr") == b""


def test_a_malformed_hook_is_refused_by_its_place(plain):
    with pytest.raises(InvalidInput, match=r"hooks\.after_start\[0\]\.command: must be a list"):
        plain.submit(":", hooks={"after_start": [{"command": "echo hi"}]})
    with pytest.raises(InvalidInput, match="afterstart"):
        plain.submit(":", hooks={"afterstart": []})
