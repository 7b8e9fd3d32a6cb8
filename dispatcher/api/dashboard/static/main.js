// Shows the page that the address names, and keeps it fresh by asking again.

import { container } from "./container.js";
import { containers } from "./containers.js";
import { h, update } from "./dom.js";
import { now, second } from "./format.js";
import { drawHeader, loginForm, notify } from "./frame.js";
import { overview } from "./overview.js";
import { empty } from "./parts.js";
import { get, request } from "./server.js";
import { spend } from "./spend.js";
import { worker } from "./worker.js";

const PAGES = new Map(Object.entries({ "": overview, containers, container, worker, spend }));
const SESSION = "dashboard/session";
const REFRESH_MS = 2000;
const CONTAINER_REFRESH_MS = 1000;
/** A slow dispatcher is asked less often: this many times as long as it took to answer. */
const REST_FACTOR = 5;
const REST_MS_MAX = 15_000;

const main = document.querySelector("main");
let session, timer, freshAt;
let turn = 0;
let drawing = Promise.resolve();

function address() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  return { path, query: Object.fromEntries(new URLSearchParams(query)) };
}

function change(values) {
  const { path, query } = address();
  const kept = Object.entries({ ...query, ...values }).filter(([, value]) => value);
  history.replaceState(null, "", `#/${path}?${new URLSearchParams(kept)}`);
  refresh();
}

async function act(order, done) {
  await order.then(() => notify(done), (error) => notify(`Not done: ${error.message}`, "failed"));
  refresh();
}

/** One at a time, unless the page is new. Of those that queue up, only the last is made. */
function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  drawing = drawing.then(() => mine === turn && draw(() => mine === turn));
}

async function draw(isWanted) {
  const { path, query } = address();
  const [began, page] = [performance.now(), { query, change, act, title: "" }];
  try {
    session ??= await get(SESSION);
    drawHeader(session, path, logOut);
    if (!session.user) return askForToken();
    Object.assign(page, { isAdmin: session.user === "admin", isArvados: session.arvados });
    const content = await (PAGES.get(path) ?? (() => empty("There is no such page.")))(page);
    if (!isWanted()) return;
    show(content, page.title);
  } catch (error) {
    if (!isWanted()) return;
    page.isSettled = explain(error);
  }
  if (page.isSettled || document.hidden) return;
  const leastMs = path === "container" ? CONTAINER_REFRESH_MS : REFRESH_MS;
  const restMs = Math.min(REST_MS_MAX, REST_FACTOR * (performance.now() - began));
  timer = setTimeout(refresh, Math.max(leastMs, restMs));
}

function show(content, title) {
  const hadFocus = main.contains(document.activeElement);
  update(main, content);
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  document.title = `${title} · crunch-dispatch`;
  if (main.classList.contains("stale")) notify("");
  main.classList.remove("stale");
  freshAt = now();
}

/** Returns whether asking again is of no use. */
function explain({ status, message }) {
  // A VM that has just gone may not be on record yet, so what was there is asked for once more.
  const wasThere = main.querySelector(".card");
  if (status === 401) session = null;
  else if (status < 500) show(h("p.empty", { role: "alert" }, message), "Refused");
  else {
    const age = freshAt ? ` This page is as of ${second(freshAt)}.` : "";
    notify(`The dispatcher does not answer (${message}). Trying again.${age}`, "failed", true);
    main.classList.add("stale");
  }
  return status < 500 && status !== 401 && !wasThere;
}

function askForToken(failure) {
  show(loginForm(logIn, failure), "Log in");
  main.querySelector("[name=token]").focus();
}

async function logIn(token) {
  try {
    session = await (await request("POST", SESSION, { token })).json();
    open();
  } catch (error) {
    askForToken(error.message);
  }
}

function logOut() {
  act(request("DELETE", SESSION).then(() => (session = null)), "");
}

function open() {
  main.replaceChildren(empty("Loading…"));
  main.focus();
  scrollTo(0, 0);
  drawing = Promise.resolve();
  refresh();
}

addEventListener("hashchange", open);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  const box = main.querySelector("[type=search]");
  if (event.key !== "/" || !box || event.target === box) return;
  event.preventDefault();
  box.focus();
});
refresh();
