"""`group_by`, a sheet with an array, and which copies then wait for which."""

import json

import pytest

from dispatcher.api.intake.requests import parse
from dispatcher.api.intake.specs import NewContainer
from dispatcher.cli.commands.run import _job_from
from dispatcher.model.errors import InvalidInput
from dispatcher.queue import dependencies

LANES = "id,sample,lane,kind\na1,A,1,x\nb1,B,1,y\na2,A,2,x\nc3,C,3,y\n"
ALIGN = "- {name: align, command: ['{{id}}']}\n"
MERGE = "- {name: merge, command: [m], group_by: [sample], after: [align]}\n"


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def job(text, sheet=LANES, **options):
        (tmp_path / "j.yaml").write_text(text)
        (tmp_path / "s.csv").write_text(sheet)
        return _job_from("j.yaml", (), {"each": "s.csv", "array": None, "rows": None} | options)

    return job


def parents(job):
    specs = [parse(NewContainer, entry).spec() for entry in job.entries]
    labels = [f"{spec.name} {spec.row}".strip() for spec in specs]
    resolved = dependencies.resolve(specs, labels, lambda uuid: False)
    assert not any(spec.rows for spec in resolved)
    return {label: list(spec.after) for label, spec in zip(labels, resolved, strict=True)}


def test_copies_wait_for_those_that_share_a_row(job):
    found = parents(
        job(
            ALIGN
            + MERGE
            + "- {name: check, command: ['{{id}}'], after: [merge]}\n"
            + "- {name: lane, command: [l], group_by: lane, after: [merge]}\n"
            + "- {name: call, command: ['{{kind}}'], group_by: [Sample], after: [merge]}\n"
            + "- {name: all, command: [a], after: [lane]}\n"
        )
    )
    assert len(found) == 4 + 3 + 4 + 3 + 3 + 1
    assert found["merge sample=A"] == ["align id=a1", "align id=a2"]
    assert found["merge sample=C"] == ["align id=c3"]
    assert found["check id=a2"] == found["call sample=A"] == ["merge sample=A"]
    assert found["lane lane=1"] == ["merge sample=A", "merge sample=B"]
    assert found["all"] == ["lane lane=1", "lane lane=2", "lane lane=3"]


def test_a_group_whose_label_is_that_of_another_row_waits_only_for_its_own(job):
    text = "- {name: a, command: ['{{v}}']}\n- {name: g, command: [g], group_by: [row], after: [a]}"
    found = parents(job(text, "row,v\n2,x\n1,x\n1,x\n"))
    assert (found["g row=2"], found["g row=1"]) == (["a row=1"], ["a row=2", "a row=3"])


def test_a_sheet_and_an_array_make_a_product_along_the_sides_that_an_entry_uses(job):
    text = """
- {name: prep, command: ['{{s}}']}
- {name: seed, command: ['{{index}}']}
- {name: fit, command: ['{{s}}', '{{index}}'], after: [prep, seed]}
- {name: best, command: [b], group_by: [s], after: [fit]}
- {name: mean, command: ['{{index}}'], after: [fit]}
"""
    made = job(text, "s\nA\nB\nC\n", array="1-2", rows="1,3")
    fits = [entry["command"] for entry in made.entries if entry["name"] == "fit"]
    assert fits == [["A", "1"], ["A", "2"], ["C", "1"], ["C", "2"]]
    found = parents(made)
    assert len(found) == 2 + 2 + 4 + 2 + 2
    assert found["fit s=C,index=1"] == ["prep s=C", "seed index=1"]
    assert found["best s=A"] == ["fit s=A,index=1", "fit s=A,index=2"]
    assert found["mean index=2"] == ["fit s=A,index=2", "fit s=C,index=2"]


@pytest.mark.parametrize(
    ("entry", "options", "problem"),
    [
        (
            "group_by: [sample]\n  env: {L: '{{lane}}'}",
            {},
            "j.yaml:4: [1].env.L: {{lane}} varies in the group sample=A: row 1 (s.csv:2) has '1', "
            "and row 3 (s.csv:4) has '2'",
        ),
        ("group_by: [id]\n  name: '{{index}}'", {"array": "1-2"}, "[1].name: {{index}} varies"),
        ("group_by: [sample]", {"outputs": ["o:{{lane}}"]}, "--output: {{lane}} varies"),
        ("group_by: [smaple]", {}, "j.yaml:3: [1].group_by: s.csv has no column {{smaple}}; did"),
        ("group_by: ['{{sample}}']", {}, "j.yaml:3: [1].group_by: must list columns"),
        ("groupby: [sample]", {}, "j.yaml:3: [1].groupby: unknown key; did you mean group_by?"),
        ("group-by: [sample]", {"each": None}, "did you mean group_by?"),
        ("group_by: []", {}, "must list columns"),
        ("group_by: [[a]]", {}, "must list columns"),
        ("group_by: [sample]", {"each": None}, "j.yaml:3: [1].group_by: needs a sheet"),
        (
            "group_by: [sample]",
            {"sheet": "id,sample\n1,A\n2,\n3,B\n4,\n"},
            "row 2 (s.csv:3); also for 4: j.yaml:3: [1].group_by: 'sample' is empty",
        ),
        (
            "group_by: [sample]\n  outputs: [{path: o, url: '{{kind}}'}]",
            {},
            "the group sample=C: j.yaml:4: [1].outputs[0]: the group sample=B writes",
        ),
    ],
)
def test_a_group_that_cannot_be_meant_is_refused_with_its_place(job, entry, options, problem):
    with pytest.raises(InvalidInput) as caught:
        job(f"{ALIGN}- command: [m]\n  {entry}\n", **options)
    assert problem in str(caught.value)


def test_groups_that_look_alike_stay_apart_with_a_warning(job, capfd):
    assert len(job(MERGE, "sample\nLiver\nlung\nliver\n").entries) == 3
    assert "Liver in row 1 (s.csv:2) and sample=liver in row 3" in capfd.readouterr().err


def test_columns_may_be_listed_with_no_brackets(job):
    made = job("- command: [m]\n  group_by: sample, kind\n")
    assert [entry["row"] for entry in made.entries][:2] == ["sample=A,kind=x", "sample=B,kind=y"]


def test_the_warning_of_rows_names_the_merge_that_would_lack_some(job, capfd):
    job(ALIGN + "- {command: [m], inputs: [{from: align, path: p}]}\n", rows="1")
    assert "j.yaml:2: [1]: warning: this runs too" in capfd.readouterr().err


def test_rows_that_cut_a_group_draw_a_warning(job, capfd):
    job(ALIGN + MERGE, rows="1,3-4")
    assert not capfd.readouterr().err
    assert parents(job(ALIGN + MERGE, rows="1-2"))["merge sample=A"] == ["align id=a1"]
    assert "leaves row 3 (s.csv:4) out of the group sample=A" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("more", "advice"),
    [
        ("", "--rows 3"),
        (MERGE, "--rows 1,3"),
        (MERGE + "- {command: [l], group_by: [lane]}\n", "--rows 1-3"),
        ("- {command: [m], inputs: [{from: align, path: p}]}\n", None),
    ],
)
def test_the_rows_to_repeat_never_leave_a_merge_short(job, more, advice):
    made = job(ALIGN + more)
    ends = [
        {"state": "Complete", "exit_code": int(entry.get("row") == "id=a2")}
        for entry in made.entries
    ]
    assert made.copies.option_for_failed(ends) == advice


def test_the_server_takes_what_a_dry_run_prints(daemon, tmp_path):
    (tmp_path / "j.yaml").write_text((ALIGN + MERGE).replace("command: [", "command: [echo, "))
    (tmp_path / "s.csv").write_text(LANES)
    printed = daemon.json("submit", "j.yaml", "--each", "s.csv", "--dry-run", cwd=tmp_path)
    assert printed["items"][4]["rows"] == ["id=a1", "id=a2"]
    (tmp_path / "copies.json").write_text(json.dumps(printed["items"]))
    a1, _, a2, _, merge, *_ = daemon.json("run", "copies.json", cwd=tmp_path)["items"]
    assert (merge["row"], merge["after"]) == ("sample=A", [a1["uuid"], a2["uuid"]])
    assert merge["exit_code"] == 0
