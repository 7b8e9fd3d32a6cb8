from test.surface import current


async def test_the_public_surface_is_the_listed_one(tmp_path):
    found, listed = await current.surface(tmp_path), current.listed()
    gone, new = "\n".join(sorted(listed - found)), "\n".join(sorted(found - listed))
    assert not gone, f"Programs rely on these, so put them back:\n{gone}"
    assert not new, f"If these are to be public, run `python -m test.surface.current`:\n{new}"


def test_adding_to_the_list_keeps_what_the_tree_has_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(current, "LIST", tmp_path / "public.txt")
    current.LIST.write_text("kept\nlost\n")
    assert current.add({"kept", "added"}) == ["added"]
    assert current.LIST.read_text() == "added\nkept\nlost\n"
