import os
import shutil
from types import SimpleNamespace

from crunch_run.staging.listing import look_at
from dispatcher.storage.areas import Areas

A, B, C = (letter * 32 for letter in "abc")
OFFER = [("home/x", "1f", 0, 0)]


def new(areas, name):
    area = areas[name]
    area.create()
    area.describe({}, [])
    return area


def with_a_file(areas, name):
    area = new(areas, name)
    assert area.link(OFFER) == {"1f"}
    (area.versions / "1f").write_text("x")
    assert not area.link(OFFER)
    return area


def test_only_the_same_user_gets_a_file_by_its_version(tmp_path):
    areas = Areas(tmp_path)
    first, others = with_a_file(areas, f"{A}-ann"), with_a_file(areas, f"{A}-bob")
    second = new(areas, f"{B}-ann")
    assert not second.link(OFFER)
    ann, again, bob = (
        a.identify(look_at("", f"{a.files}/home/x")) for a in (first, second, others)
    )
    assert ann == again != bob


def test_a_file_that_takes_anothers_place_has_another_version(tmp_path):
    area, versions = new(Areas(tmp_path), A), set()
    for text in "abc":
        (area.files / "x").unlink(missing_ok=True)
        (area.files / "x").write_text(text)
        os.utime(area.files / "x", (0, 0))
        versions.add(area.version_of(look_at("", f"{area.files}/x")))
    assert len(versions) == 3


def test_a_short_disk_takes_the_oldest_spare_area_and_no_other(tmp_path, monkeypatch):
    areas = Areas(tmp_path)
    for age, name in enumerate((A, B, C)):
        area = new(areas, name)
        if name != C:
            area.mark("spare")
        os.utime(area.folder, (area.used_at() - age,) * 2)

    def usage(path):
        return SimpleNamespace(total=2**40, free=2**40 if len(areas.names()) < 3 else 0)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert areas.sweep(areas.names(), (), 3600, 0) == [B]
    assert areas.sweep(areas.names(), (), 3600, 2**41) == [A]
