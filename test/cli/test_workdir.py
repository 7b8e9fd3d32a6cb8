"""`--workdir` and `--exclude`."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from dispatcher.cli.commands.run import _prepared
from dispatcher.cli.submitting.workdir import _project_files
from dispatcher.model.errors import InvalidInput
from test.support.daemon import cli

LIST = "--", "sh", "-c", "find . -type f | LC_ALL=C sort"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def sent(folder):
    return {n for n, item in _project_files(folder, ".", None).items() if not item.is_directory}


@pytest.fixture
def project(tmp_path):
    files = {".git/HEAD": "", ".env": "KEY=1", ".venv/lib.py": "", "main.py": "12345", "a.log": ""}
    write(tmp_path / "p", files | {".gitignore": ".env\n", ".crunchignore": ".venv/\n"})
    return tmp_path / "p"


@pytest.fixture(params=["local", "remote"])
def run(request, project):
    where = ["--local"]
    if request.param == "remote":
        where = ["--config", request.getfixturevalue("daemon").config]

    def run(*args):
        done = cli("run", *where, *args, cwd=project, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_a_workdir_brings_the_project_and_says_how_much(run):
    done = run("--workdir", ".", "--exclude", "*.log", "--input", "main.py", *LIST)
    assert done.stdout.split() == ["./.crunchignore", "./.gitignore", "./main.py"]
    assert done.stderr == "--workdir sends 3 files, 17B in all\n"


def test_an_input_still_brings_everything_but_warns(run):
    done = run("--input", ".", "--exclude", ".git", "--exclude", "./*.py", *LIST)
    names = ".crunchignore", ".env", ".gitignore", ".venv/lib.py", "a.log"
    assert done.stdout.split() == [f"./{name}" for name in names]
    assert "warning: --input sends .env, .venv with" in done.stderr


def test_what_one_input_leaves_out_does_not_come_with_another(run):
    done = run("--workdir", ".", "--input", ".venv:other", "--exclude", "*.log", *LIST)
    assert done.stdout.split() == ["./.crunchignore", "./.gitignore", "./main.py", "./other/lib.py"]


def test_outputs_in_the_project_do_not_keep_it_from_being_reused(run, project):
    (project / "mine").mkdir()
    script = "mkdir new deep && cp main.py new/a && cp main.py deep/b && touch mine/c d.out e"
    outputs = "new", "deep/b", "mine", "*.out", "e:more/"
    args = "--workdir", ".", *(f"--output={o}" for o in outputs), "--", "sh", "-c", script

    def is_reused():
        return bool(json.loads(run("--reuse", "--json", *args).stdout)["items"][0]["reused_from"])

    assert [is_reused(), is_reused()] == [False, True]
    (project / ".env").write_text("ignored")
    assert is_reused()
    (project / "main.py").write_text("54321")
    assert not is_reused()
    assert (project / "deep/b").read_text() == "54321"


def test_a_file_that_now_goes_into_a_folder_of_its_old_name_is_not_reused(run, project):
    run("--output", "a:x", "--", "touch", "a")
    (project / "x").rename(project / "y")
    (project / "x").mkdir()
    assert "not run again" not in run("--reuse", "--output", "a:x", "--", "touch", "a").stderr
    assert (project / "x/a").is_file()


def test_a_step_gets_the_new_output_of_another_and_not_the_projects_old_copy(run, project):
    job = """
- {name: a, command: [sh, -c, "echo new > x"], outputs: [{path: x, url: x}]}
- {command: [cat, x], inputs: [{url: x, path: x}], after: [a]}
"""
    write(project, {"j.yaml": job, "x": "old\n"})
    done = run("j.yaml", "--workdir", ".")
    assert done.stdout.split()[-1] == "new"
    assert "--workdir leaves out 'x': other inputs take their place" in done.stderr


def test_ignore_files_count_from_the_top_of_the_repository_however_they_were_saved(project):
    write(
        project,
        {
            ".gitignore": "\ufeff*.tmp \r\n\r\n# note\r\nsub/\r\n/sub/top\r\nbig\r\n[\\",
            "sub/.crunchignore": "!big\n",
            **dict.fromkeys(["sub/a.tmp", "sub/top", "sub/big", "sub/in/top", "sub/in/.git"], ""),
        },
    )
    assert sent(project / "sub") == {".crunchignore", "big", "in/top"}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"workdir": "main.py"}, "--workdir: no such directory: 'main.py'"),
        ({"excludes": ["x"]}, "--exclude: needs --workdir or --input"),
        ({"workdir": ".", "excludes": [""]}, "--exclude: '' is not a pattern"),
        ({"workdir": "wide"}, "wide/.gitignore: not UTF-8 text"),
    ],
)
def test_bad_input_is_refused(project, monkeypatch, options, problem):
    monkeypatch.chdir(project)
    (project / "wide").mkdir()
    (project / "wide/.gitignore").write_text(".env\n", "utf-16")
    (project / "wide/.env").touch()
    with pytest.raises(InvalidInput) as caught:
        unset = dict.fromkeys(("each", "array", "rows", "dry_run"), None) | {"inputs": ()}
        _prepared(None, ["true"], unset | options, False)
    assert problem in str(caught.value)


@pytest.mark.real
def test_what_is_left_out_is_what_git_leaves_out(tmp_path):
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "XDG_CONFIG_HOME": os.devnull}
    subprocess.run(["git", "init", "-q", tmp_path], check=True, env=env)
    parts = "a", "b", "a.x", "*", "**", "*.x", "[ab]", "?", "a*", "[!a]"
    for seed in range(150):
        rng, top = random.Random(seed), tmp_path / str(seed)
        folders = ["", "a/", "a/a/", "a/b/", "b/", "b/a.x/", "a/b/a/"]
        names = (f + n for f in folders for n in ("a", "b", "a.x", "c"))
        write(top, {name: "" for name in names if f"{name}/" not in folders})
        for folder in "", *rng.sample(folders[1:], 2):
            lines = (
                rng.choice(["", "!"])
                + rng.choice(["", "", "/"])
                + "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3])))
                + rng.choice(["", "", "/"])
                for _ in range(4)
            )
            write(top, {f"{folder}.gitignore": "\n".join(lines)})
        argv = "git", "ls-files", "--others", "--exclude-standard"
        by_git = subprocess.check_output(argv, cwd=top, env=env, text=True)
        rules = {str(p.relative_to(top)): p.read_text() for p in Path(top).rglob(".gitignore")}
        assert sent(top) == set(by_git.split()), rules
        shutil.rmtree(top)


@pytest.mark.parametrize(
    "args",
    [
        "--workdir . --exclude {}/data/raw",
        "--workdir {}/data --exclude data/raw/",
        "--input data:d --exclude data/raw",
        "--input ../p/data --exclude ../p/data/raw",
        "--input {}/data/** --exclude {}/data/raw",
    ],
)
def test_an_exclude_may_be_a_path_into_the_folder(daemon, project, args):
    write(project, {"data/raw/private": "", "data/sub/raw/kept": ""})
    words = [word.format(project) for word in args.split()]
    found = daemon.cli("run", *words, *LIST, cwd=project, text=True).stdout
    assert ("kept" in found, "private" in found) == (True, False)


@pytest.mark.parametrize("option", ["--input", "--output", "--workdir", "--exclude"])
def test_submit_sends_those_who_bring_files_to_run(option):
    done = cli("submit", option, ".", "--", "true", text=True)
    assert (done.returncode, f"`run --detach {option}" in done.stderr) == (2, True)
