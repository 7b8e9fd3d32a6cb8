def test_capacity_prints_what_fits_and_a_plan_too_large_is_refused(daemon):
    shown = daemon.cli("capacity", "--vcpus", "2", "--requires", "arch=amd64")
    assert b"fit now" in shown.stdout
    assert b"MaxInstances (1) is reached" in shown.stdout
    refused = daemon.cli("submit", "--strategy", "auto", "--copies", "9", "--", "true")
    assert refused.returncode == 1
    assert b"asks for 9, and " in refused.stderr
