from test.inside.conftest import odd_sleep, sleepers
from test.support.polling import until


def test_a_container_removed_from_outside_frees_its_room(site):
    seconds = odd_sleep()
    uuid = site.running(f"exec sleep {seconds}", max_attempts=1)
    [command] = until(lambda: sleepers(seconds))
    if site.engine_name in ("podman", "docker"):
        names = site.engine.run("ps", "--no-trunc", "--format", "{{.Names}}").split()
        [name] = [name for name in names if seconds in site.engine.run("inspect", name)]
        site.engine.run("rm", "--force", name, check=False)
    else:
        command.kill()
    assert site.ended(uuid)["exit_code"] != 0
    until(lambda: all(uuid not in worker["containers"] for worker in site.client.instances()))
    running = site.client.page(state="Locked,Running")["total"]
    assert sum(worker["used_vcpus"] for worker in site.client.instances()) == running


def test_the_log_lines_of_concurrent_containers_stay_whole(plain, tmp_path):
    script = 'for i in $(seq 300); do printf "$0$0"; printf "$0\\\\n"; done'
    job = tmp_path / "job.yaml"
    job.write_text("".join(f"- command: [sh, -c, '{script}', {word}]\n" for word in "xyz"))
    lines = plain.cli("run", job).stdout.splitlines()
    assert sorted(line.split()[-1] for line in lines) == sorted([b"xxx", b"yyy", b"zzz"] * 300)
