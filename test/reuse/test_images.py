"""Tags that move, on real engines."""

import pytest

from test.reuse.conftest import Lab, step

pytestmark = pytest.mark.real


@pytest.mark.parametrize("engine", ["podman", "docker"], indirect=True)
def test_an_image_that_is_rebuilt_on_loopback_is_noticed_with_no_vm(engine, registry, tmp_path):
    tag = "localhost/rebuilt:1"
    entry = step("cat /version", image=tag)

    def build(version):
        name = registry.push(f"reuse/built:{version}", {"version": version.encode()})
        engine.run("pull", *["--tls-verify=false"] * (engine.name == "podman"), name)
        engine.run("tag", name, tag)

    build("1")
    mounts = [{"Source": str(tmp_path), "Target": "/ref"}]
    with Lab(tmp_path, engine.name, EngineEnvironment=engine.environment, Mounts=mounts) as lab:
        first = lab.run(entry)
        again = lab.run(entry)
        assert again["reused_from"] == first["uuid"], again["not_reused"]
        assert again["original"]["on_trust"] == [f"the tag {tag}", "the mount /ref"]
        lab.give_back_instances()
        build("2")
        rebuilt = lab.run(entry)
        assert f"this host has another image under {tag}" in rebuilt["not_reused"]
        assert lab.cli("logs", rebuilt["uuid"]).stdout == b"2"
        assert lab.run(entry)["reused_from"] == rebuilt["uuid"]


def test_a_tag_is_trusted_until_a_node_has_another_image_under_it(apptainer, registry, tmp_path):
    """Each instance of apptainer's has images of its own, as a cloud's has."""
    tag = registry.push("reuse/moved:1", {"version": b"1"})
    entry = step("cat /version", image=tag)
    with Lab(tmp_path, "apptainer", EngineEnvironment=apptainer.environment) as lab:
        first = lab.run(entry)
        assert lab.run(entry)["reused_from"] == first["uuid"]
        lab.give_back_instances()
        registry.push("reuse/moved:1", {"version": b"2"})
        assert lab.run(entry)["reused_from"] == first["uuid"]
        [other] = lab.client.submit([step("echo up; sleep 600", image=tag)])
        next(lab.client.log(other["uuid"], "stdout", 1, follow=True))
        assert "has another image" in lab.run(entry)["not_reused"]
        lab.clear()
