import json
import os
import traceback
from pathlib import Path

import pytest

from dispatcher.config.dump import dump_config
from dispatcher.config.load import load_config, parse_config
from dispatcher.config.paths import default_state_dir
from dispatcher.model.errors import InvalidInput
from dispatcher.model.instance_type import DEFAULT_CLOUD, Gpu, InstanceType

SECRET = "hunter2" * 5
TOKEN = f"ManagementToken: {SECRET}\n"
KEY = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text):
        Path("c.yml").write_text(text)
        return load_config(Path("c.yml"))

    return load


def cloud(keys):
    return f"Containers: {{CloudVMs: {{{keys}}}}}\n"


def one_type(keys):
    return f"InstanceTypes: {{a: {{{keys}}}}}\n"


def test_no_file_gives_one_loopback_instance_the_size_of_this_host():
    config = load_config(None)
    settings = config.clouds[DEFAULT_CLOUD]
    assert (settings.driver, settings.max_instances, settings.boot_probe_command) == (
        "loopback",
        1,
        "true",
    )
    assert config.types["localhost"].vcpus == len(os.sched_getaffinity(0))
    assert config.dispatch.listen == ("127.0.0.1", 9006)
    assert config.dispatch.state_dir == Path(os.environ["XDG_STATE_HOME"], "crunch-dispatch")
    assert (config.cluster_id, config.source, config.warnings) == ("local", None, ())


def test_a_default_container_fits_a_tiny_host(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 4096)
    assert load_config(None).types["localhost"].ram_bytes == 1280 * 2**20 * 100 // 95


def test_a_relative_state_home_is_ignored(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert default_state_dir() == Path.home() / ".local/state/crunch-dispatch"


def test_what_is_set_beats_the_loopback_defaults(load):
    settings = load(cloud("MaxInstances: 3, BootProbeCommand: 'false'")).clouds[DEFAULT_CLOUD]
    assert (settings.max_instances, settings.boot_probe_command) == (3, "false")


def test_a_real_cloud_has_its_own_defaults(load):
    config = load(cloud("Driver: ec2, SSHPort: '2222'") + one_type("VCPUs: 1, RAM: 1GiB"))
    settings = config.clouds[DEFAULT_CLOUD]
    assert (settings.max_instances, settings.ssh_port) == (64, 2222)
    assert settings.boot_probe_command == "! cat /var/lib/crunch-dispatch/not-ready 2>/dev/null"


@pytest.mark.parametrize(
    "text", ["", "Dispatch:\nInstanceTypes:", cloud("MaxInstances: null, TimeoutIdle: ~")]
)
def test_null_keeps_the_default(load, text):
    assert dump_config(load(text)) == dump_config(load_config(None))


@pytest.mark.parametrize("zero", ["0", "0s", "-1m"])
def test_a_zero_timer_keeps_its_default_and_says_so(load, zero):
    config = load(TOKEN + cloud(f"TimeoutIdle: {zero}"))
    assert config.clouds[DEFAULT_CLOUD].timeout_idle_s == 60
    assert config.warnings == (
        "c.yml:2: Containers.CloudVMs.TimeoutIdle: zero or less means the default, 1m",
    )


def test_relative_paths_start_at_the_file(tmp_path):
    (tmp_path / "k.pem").write_text(KEY)
    (tmp_path / "c.yml").write_text(
        "Dispatch: {StateDir: state}\nContainers: {DispatchPrivateKey: k.pem}\n"
        f"TLS: {{Certificate: k.pem, Key: 'file://{tmp_path}/k.pem'}}"
    )
    config = load_config(tmp_path / "c.yml")
    assert config.dispatch.state_dir == tmp_path / "state"
    assert config.tls.certificate == config.tls.key == tmp_path / "k.pem"
    assert config.containers.dispatch_private_key == KEY


@pytest.mark.parametrize(
    ("text", "address"),
    [("localhost:0", ("localhost", 0)), ("[::1]:80", ("::1", 80)), (81, ("127.0.0.1", 81))],
)
def test_listen(tmp_path, text, address):
    assert parse_config({"Dispatch": {"Listen": text}}, tmp_path).dispatch.listen == address


def test_types_and_their_preemptible_twins(load):
    types = load("""
Containers: {PreemptiblePriceFactor: 0.3}
InstanceTypes:
  a: {VCPUs: 2, RAM: 4GiB, Price: 0.1, AddedScratch: 1GB,
      GPU: {Stack: cuda, DriverVersion: 12.10, DeviceCount: 1}}
  b: {VCPUs: 1, RAM: 1GiB}
  b.preemptible: {VCPUs: 1, RAM: 1GiB, Price: 7, Preemptible: yes}
""").types
    assert sorted(types) == ["a", "a.preemptible", "b", "b.preemptible"]
    assert types["a.preemptible"] == InstanceType(
        "a.preemptible", "a", 2, 2**32, 0.03, 0, 10**9, True, Gpu("cuda", "12.10", "", 1)
    )
    assert types["b.preemptible"].price == 7


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            "\nContainers:\n  CloudVMs:\n    TimeoutIdel: 1m",
            "c.yml:4: Containers.CloudVMs.TimeoutIdel: unknown key; did you mean TimeoutIdle?",
        ),
        ("dispatch:", "dispatch: unknown key; did you mean Dispatch?"),
        ("clusters: {zzzzz: {}}", "did you mean Clusters?"),
        ("MaxInstances: 1", "did you mean Containers.CloudVMs.MaxInstances?"),
        ("Dispatch: {Teams: {}}", "Dispatch.Teams: unknown key"),
        ("Dispatch: {KillGrace: 2m}", "Dispatch.KillGrace: KillGrace (2m) must be below"),
        (cloud("TimeoutTERM: 5s"), "TimeoutTERM: KillGrace (10s) must be below"),
        ("Dispatch: {TimeoutConnect: 0}", "TimeoutConnect: must be greater than 0"),
        ("Dispatch: {Listen: 'h:65536'}", "Listen: must be HOST:PORT"),
        ("Dispatch: {Listen: ':80'}", "Listen: names no host"),
        ("Dispatch: {StateDir: c.yml}", "is a file, not a directory"),
        ("Containers: {MaxDispatchAttempts: 0}", "MaxDispatchAttempts: must be greater"),
        (cloud("MaxInstances: -1"), "MaxInstances: must be greater"),
        (cloud("TimeoutIdle: 30"), "TimeoutIdle: '30' has no unit"),
        (one_type("RAM: 1GiB"), "InstanceTypes.a.VCPUs: is required"),
        (one_type("VCPUs: 0, RAM: 1GiB"), "VCPUs: must be greater"),
        (one_type("VCPUs: 1, RAM: 16"), "RAM: must be at least 1MiB"),
        (one_type("VCPUs: 1, RAM: 1GiB, Price: NaN"), "Price: must be a finite number"),
        (one_type("VCPUs: 1, RAM: 1GiB, Scratch: 1GB"), "Scratch?"),
        ("InstanceTypes: [{Name: a}]", "InstanceTypes: must be a mapping"),
        ("- a", "c.yml: must be a mapping"),
        ("Clusters: {aaaaa: {}, bbbbb: {}}", "exactly one cluster"),
        ("Clusters: {toolong: {}}", "five lower-case letters"),
        ("Clusters: {zzzzz: {}}\nDispatch: {}", "c.yml:2: Dispatch: belongs under"),
        ("Clusters: {zzzzz: {Dispatch: {Lisen: 1}}}", "Clusters.zzzzz.Dispatch.Lisen: unknown key"),
        (f"ManagementToken: {SECRET} x", "ManagementToken: may hold only"),
        (f"{{ManagementToken:{SECRET}}}", "a colon and a space"),
        (f"Dispatch: {{Queue: 'mysql://u:{SECRET}@h/db'}}", "Queue: must be"),
        (f"Containers: {{DispatchPrivateKey: {SECRET}}}", "DispatchPrivateKey: cannot read"),
        (f"TLS: {{Key: {json.dumps(KEY)}}}", "TLS.Key: must be a path"),
    ],
)
def test_refused_with_the_place_and_no_secret(load, text, problem):
    with pytest.raises(InvalidInput) as caught:
        load(text)
    assert problem in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"absent\.yml: cannot read the config: No such file"):
        load_config(tmp_path / "absent.yml")


def test_half_of_tls_is_refused_even_among_unknown_keys(load):
    Path("k.pem").write_text(KEY)
    with pytest.raises(InvalidInput, match="TLS: set both"):
        load("Clusters: {zzzzz: {TLS: {Key: k.pem, ACME: {}}}}")


def test_a_whole_arvados_file_warns_of_what_is_not_used(load):
    config = load(f"""AutoReloadConfig: true
Clusters:
  zzzzz:
    ManagementToken: {SECRET}
    Volumes: {{}}
    Containers:
      StaleLockTimeout: 1m
      CloudVMs:
        maxInstances: 2
        ImageID: ami-1
    InstanceTypes:
      SAMPLE: {{}}
      a: {{VCPUs: 1, RAM: 1GiB}}
""")
    assert (config.cluster_id, list(config.types)) == ("zzzzz", ["a"])
    assert config.clouds[DEFAULT_CLOUD].max_instances == 64
    assert [warning.replace("Clusters.zzzzz.", "") for warning in config.warnings] == [
        "c.yml:1: AutoReloadConfig: unknown key",
        "c.yml:5: Volumes: unknown key",
        "c.yml:7: Containers.StaleLockTimeout: has no effect here",
        "c.yml:9: Containers.CloudVMs.maxInstances: unknown key; did you mean MaxInstances?",
        "c.yml:10: Containers.CloudVMs.ImageID: has no effect with the loopback driver",
    ]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("", "nobody gets in"),
        (TOKEN + cloud("Driver: ec2"), "has no entry in InstanceTypes"),
        ("ManagementToken: short", "shorter than 32"),
        (TOKEN + "Dispatch: {Listen: '0.0.0.0:1'}", "without TLS"),
        (TOKEN + one_type("VCPUs: 1, RAM: 256MiB"), "holds no container"),
    ],
)
def test_warnings(load, text, warning):
    [found] = load(text).warnings
    assert warning in found


def test_no_secret_is_in_a_repr_or_the_dump(tmp_path):
    settings = {"DriverParameters": {"Anything": SECRET}, "InstanceInitCommand": SECRET}
    config = parse_config(
        {
            "ManagementToken": SECRET,
            "SystemRootToken": SECRET,
            "PostgreSQL": {"Connection": {"password": SECRET}},
            "Containers": {"DispatchPrivateKey": KEY, "CloudVMs": settings},
        },
        tmp_path,
    )
    assert config.management_token == SECRET
    assert "hunter2" not in f"{config} {config!r} {json.dumps(dump_config(config))}"
    with pytest.raises(InvalidInput, match="ManagementToken"):
        parse_config(dump_config(config), tmp_path)


def test_a_dump_loads_back_the_same(load):
    config = load(
        cloud("ProbeInterval: 1500us")
        + one_type("VCPUs: 1, RAM: 1.1GiB, GPU: {DeviceCount: 2, VRAM: 8GB}")
    )
    again = load(json.dumps(dump_config(config)))
    assert again.types == config.types
    assert again.clouds[DEFAULT_CLOUD].probe_interval_s == 0.0015
    assert dump_config(again) == dump_config(config)


def test_a_dump_of_lists_and_maps_of_sections_loads_back_the_same(load):
    config = load("""
        Dispatch:
          Users: {ann: {Share: 2}}
          Secrets: {KEY: {File: key.txt, Users: [ann]}}
          Mounts: [{Source: /opt/a, Target: /b, Users: [ann]}]
          StorageRoots: [/srv/a, {URL: /srv/b, Users: [ann]}]
          Registries: {example.org: {Username: me, PasswordFile: password.txt}}
          TES: {Rules: [{Name: "a*", Timeout: 90s, RAMMax: 2GiB}]}
          Environments: {web: {Ports: [80]}}
        """)
    assert load(json.dumps(dump_config(config))).dispatch == config.dispatch


def test_a_mask_is_never_taken_for_a_value(load):
    dump = dump_config(load(cloud("InstanceInitCommand: mount -a")))
    with pytest.raises(InvalidInput, match="InstanceInitCommand: was masked by `config dump`"):
        load(json.dumps(dump))


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ("MonthlyBudget: 5", "did you mean Dispatch.Users.NAME.MonthlyBudget?"),
        ("Warm: 5", "did you mean Dispatch.Environments.NAME.Warm?"),
        ("MaxPricePerHour: 1,000", "write a number with no comma"),
    ],
)
def test_an_unknown_key_gets_a_hint(load, keys, hint):
    with pytest.raises(InvalidInput) as error:
        load(f"Dispatch: {{{keys}}}")
    assert str(error.value).endswith(hint)


@pytest.mark.parametrize("value", ["-1", "lots", "1e12"])
def test_a_limit_of_arvados_may_be_anything_without_its_queue(load, value):
    config = load(TOKEN + f"API: {{MaxConcurrentRequests: {value}}}")
    assert [warning.split(": ", 1)[1] for warning in config.warnings] == ["API: has no effect here"]
