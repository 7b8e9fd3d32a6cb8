"""`from`, under a real dispatcher with local folders."""

import json
import os
import signal

import pytest

from crunch_run.staging.cache import LARGE_BYTES
from dispatcher.model.errors import InvalidInput
from test.scheduler.staging.conftest import entry, fill, job
from test.support.daemon import cli

LIST = "cd in; find . -mindepth 1 | sort; find . -type f -size -2 | sort | xargs -r cat"


def merge(source="make", script=LIST, **more):
    return job(script, inputs=[{"from": source, "path": "in", **more}])


def printed(site, submitted):
    done = site.finished(submitted["uuid"])
    assert (done["outcome"], done["message"]) == ("exited", "")
    return site.stdout(done).decode().split()


def test_it_is_what_the_parents_stored_and_nothing_else_in_their_folders(site, data):
    fill(data, {"bams/dropped": b"dropped", "qc/old": b"old", "A/stale": b"stale"})
    makers = [
        job(
            f"mkdir -p d/empty; echo {s} | tee bam {s}.txt d/x; truncate -s {LARGE_BYTES} d/big",
            name="make",
            outputs=[
                entry("bam", data / f"bams/{s}.bam"),
                entry("*.txt", data / "qc"),
                entry("d", data / s),
                entry("absent", data / f"{s}.absent", optional=True),
            ],
        )
        for s in "AB"
    ]
    *made, everything, narrowed, nothing = site.client.submit(
        [*makers, merge(), merge(output="/work/bam"), merge(output="absent")]
    )
    uuids = [one["uuid"] for one in made]
    assert everything["after"] == everything["inputs"][0]["containers"] == uuids
    trees = [f"./{s}{name}" for s in "AB" for name in ("", ".bam", "/big", "/empty", "/x")]
    expected = [*trees, "./qc", "./qc/A.txt", "./qc/B.txt", *"AAABBB"]
    assert sorted(printed(site, everything)) == sorted(expected)
    assert printed(site, narrowed) == ["./A.bam", "./B.bam", "A", "B"]
    assert printed(site, nothing) == []


def test_it_may_fill_the_work_directory_and_name_a_stored_container(site, data):
    made = site.run("echo one > f", outputs=[entry("f", (data / "a b").as_uri())])
    [child] = site.client.submit([merge(made["uuid"], "cat 'a b'", path=".")])
    assert printed(site, child) == ["one"]


def rewrite_unseen(path):
    before = path.stat()
    path.write_bytes(b"two\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["f", "d/f"])
@pytest.mark.parametrize(
    ("harm", "words"), [(rewrite_unseen, "has changed"), (os.unlink, "is gone")]
)
def test_a_file_that_has_changed_or_gone_fails_the_staging(site, data, name, harm, words):
    outputs = [entry("d/f", data / "f"), entry("d", data / "d")]
    made = site.run("mkdir d; echo one > d/f", outputs=outputs)
    harm(data / name)
    done = site.finished(site.client.submit([merge(made["uuid"])])[0]["uuid"])
    assert (done["outcome"], done["exit_code"]) == ("staging_failed", None)
    assert done["message"] == f"input from '{made['uuid']}': '{data / name}' {words}"


def test_globs_that_turn_out_to_share_a_name_fail_the_staging(site, data):
    first = job("touch x", name="make", outputs=[entry("*", data / "out")])
    submitted = site.client.submit([first, first, merge()])
    done = site.finished(submitted[2]["uuid"])
    assert done["outcome"] == "staging_failed"
    assert done["message"].startswith("input from 'make': two of its outputs have a file named")


def test_a_rerun_takes_the_originals_successes_too_and_a_restart_loses_nothing(own):
    data = own.data
    makers = [
        job(f"{test}; mkdir d; echo {s} > d/f", name="make", outputs=[entry("d", data / s)])
        for s, test in (("A", "true"), ("B", f"test -e {data}/fixed || exit 1"))
    ]
    first = [own.finished(c["uuid"]) for c in own.client.submit([*makers, merge()])]
    assert [c["outcome"] for c in first] == ["exited", "exited", "dependency_failed"]
    own.stop(signal.SIGKILL)
    own.start()
    (data / "fixed").touch()
    again, merged = own.client.rerun(first[0]["submission"], {})
    assert merged["inputs"][0]["containers"] == [first[0]["uuid"], again["uuid"]]
    assert printed(own, merged) == ["./A", "./A/f", "./B", "./B/f", "A", "B"]


def maker(*outputs):
    return job("true", name="make", outputs=[entry(path, f"DATA/{url}") for path, url in outputs])


SHARE = r"\[2\].inputs\[0\].from: two outputs of 'make' would share the name "


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([maker(("a", "a")), merge("mkae")], r"\[1\].inputs\[0\].from: 'mkae' is .* mean 'make'"),
        ([maker(), merge()], r"\[1\].inputs\[0\].from: 'make' has no outputs"),
        ([maker(("a", "a")), merge(output="b")], r"\[1\].inputs\[0\].output: .* 'b', only 'a'"),
        ([maker(("a", "x/a")), maker(("a", "y/a")), merge()], f"{SHARE}'a'"),
        ([maker(("a", "x")), maker(("b", "x")), merge()], f"{SHARE}'x'"),
        ([maker(("a", "x/")), maker(("d/a", "x/")), merge()], f"{SHARE}'x/a'"),
        ([maker(("*", "x/qc")), maker(("*", "y/qc/")), merge()], f"{SHARE}'qc'"),
        ([merge() | {"name": "make"}], r"\[0\].inputs\[0\].from: a cycle"),
        ([merge(content="x")], r"\[0\].inputs\[0\]: must have either"),
        ([merge("")], r"\[0\].inputs\[0\].from: "),
        ([merge(optional=True)], "cannot be optional"),
        ([merge(None, content="x", output="a")], "needs one"),
        ([job("true", outputs=[entry("a", "a", on_failure="keep")])], r"on_failure: .*'aside'"),
    ],
)
def test_refused_at_submission_with_its_place(site, entries, problem):
    for output in (output for one in entries for output in one.get("outputs", ())):
        output["url"] = output["url"].replace("DATA", str(site.data))
    with pytest.raises(InvalidInput, match=problem):
        site.client.submit(entries)


def test_a_dry_run_refuses_it_too_and_gives_the_line(tmp_path):
    entries = maker(("a", "x/a"), ("b", "y/a")), merge()
    (tmp_path / "j.yaml").write_text("".join(f"- {json.dumps(one)}\n" for one in entries))
    result = cli("submit", "--dry-run", "j.yaml", cwd=tmp_path, text=True)
    assert result.returncode and "j.yaml:2: [1].inputs[0].from: two outputs" in result.stderr
