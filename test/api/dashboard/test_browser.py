from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import aiohttp
import pytest

from dispatcher.service import Service
from test.api.conftest import HELD, TOKEN, Api, gated, make_config, serving
from test.support.browser import dashboard

pytestmark = pytest.mark.real
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ANN = "ann-" * 10
SCROLLS_SIDEWAYS = """[...document.querySelectorAll(".scroll")]
    .some((box) => box.scrollWidth > box.clientWidth)"""


async def see(page, text, within="main"):
    await page.locator(within).get_by_text(text).first.wait_for()


async def press(page, name):
    """By the keyboard."""
    await page.get_by_role("button", name=name, exact=True, disabled=False).press("Enter")


async def test_a_container_is_watched_to_its_end_and_its_vm_is_held_and_drained(api, tmp_path):
    job = gated(tmp_path / "gate", f"echo '{MARKUP}'", "printf 'the \\033[31mend\\a'")
    path = await api.path_of(job | {"name": f"{MARKUP}\x1b[2J", "priority": 0})
    async with dashboard(api.url, TOKEN) as page:
        await page.evaluate("window.neverReloaded = true")
        assert await page.evaluate("document.cookie") == ""
        await see(page, "priority is 0", "[aria-label=Queue]")
        await page.get_by_role("link", name="Containers").click()
        await page.get_by_role("link", name=MARKUP).click()
        await see(page, "Queued", ".heading")
        assert await page.locator("h1").inner_text() == f"{MARKUP}␛[2J"

        await api.json(path, "PATCH", json={"priority": 1})
        await see(page, "Running", ".heading")
        await see(page, MARKUP, ".log")
        (tmp_path / "gate").touch()
        await see(page, "Complete", ".heading")
        assert await page.locator(".log").inner_text() == f"{MARKUP}\nthe end␇"
        await see(page, "of 1 GiB", ".meter")
        assert await page.locator("main img, main b").count() == 0

        [vm] = (await api.json("/api/v1/instances"))["items"]
        await page.get_by_role("link", name="Overview").click()
        await page.locator(".row a[data-tone=succeeded]").wait_for()
        await page.get_by_role("link", name=vm["id"]).click()
        await see(page, MARKUP, "table")
        await press(page, "Hold")
        await see(page, "hold", ".heading .badge")
        assert await page.evaluate("document.activeElement.textContent") == "Hold"
        await press(page, "Run")
        await see(page, "idle", ".heading")

        await press(page, "Drain")
        await page.keyboard.press("Enter")  # The focus begins on the harmless answer.
        await press(page, "Kill")
        await page.keyboard.press("Escape")
        await press(page, "Drain")
        [vm] = (await api.json("/api/v1/instances"))["items"]
        assert (vm["state"], vm["idle_behavior"]) == ("idle", "run")
        await page.get_by_role("dialog").get_by_role("button", name="Drain").click()
        await see(page, "gone", ".heading")
        await see(page, "its hold was lifted", "[aria-label=History]")
        assert await page.evaluate("window.neverReloaded")


async def test_it_outlives_a_restart_and_then_cancels_and_kills(tmp_path):
    job = gated(tmp_path / "gate", "seq 900000; echo last line")
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(AsyncExitStack())
        url = (await first.enter_async_context(Service(make_config(tmp_path)))).url
        session = await stack.enter_async_context(aiohttp.ClientSession())
        stack.callback((tmp_path / "gate").touch)
        container = await Api(url, session).running(job)
        page = await stack.enter_async_context(dashboard(url, TOKEN, expected=["net::ERR_"]))
        await page.goto(f"{url}/#/container?id={container['uuid']}")
        await see(page, "900000\nlast line", ".log")
        assert len(await page.locator(".log").inner_text()) <= 256 * 1024
        await first.aclose()
        await see(page, "does not answer", "#notice")
        async with serving(make_config(tmp_path, Listen=urlsplit(url).netloc)):
            await page.locator("main:not(.stale)").wait_for()
            await press(page, "Cancel")
            await press(page, "Cancel it")
            await see(page, "Cancelled", ".heading")
            assert await page.evaluate("document.activeElement.tagName") == "MAIN"
            await page.get_by_role("link", name=container["instance"]).click()
            await press(page, "Kill")
            await page.get_by_role("dialog").get_by_role("button", name="Kill").click()
            await see(page, "killed by the admin: from the dashboard", "[aria-label=History]")


async def test_a_user_on_a_phone_sees_only_their_own(tmp_path):
    async with serving(
        make_config(tmp_path, Users={"ann": {"Token": ANN, "Trusted": True}})
    ) as api:
        await api.submit(HELD | {"name": "the admin's"})
        await api.submit(HELD | {"name": "w" * 200, "row": "n=1"}, token=ANN)
        async with dashboard(api.url, ANN) as page:
            await page.set_viewport_size({"width": 360, "height": 700})
            for link, text in [("w [n=1]", "None yet"), ("Spend", "Days"), ("Overview", "Latest")]:
                await page.get_by_role("link", name=link).click()
                await see(page, text)
                assert await page.evaluate("document.documentElement.scrollWidth") == 360
                assert not await page.evaluate(SCROLLS_SIDEWAYS)
                shown = await page.locator("main").inner_text()
                assert "admin's" not in shown and "Fleet" not in shown
            ticks = """import("./dashboard/static/charts.js")
                .then(({ Scale }) => new Scale(0, 88).ticks.length)"""
            assert await page.evaluate(ticks) <= 4  # More times with seconds would overlap.
            await press(page, "Log out")
            await page.get_by_label("Token").wait_for()
            assert await page.context.cookies() == []
