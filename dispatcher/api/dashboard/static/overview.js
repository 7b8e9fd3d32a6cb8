// The first page: what is wrong, what waits, what it costs, and the fleet.

import { Scale, meter, priceChart } from "./charts.js";
import { containerTable } from "./containers.js";
import { h } from "./dom.js";
import { count, duration, epoch, money, now, plural, size, words } from "./format.js";
import { badge, card, containerUrl, empty, pager, picker, search, workerLink } from "./parts.js";
import { get } from "./server.js";
import { timeline } from "./timeline.js";

const SPANS = [[300, "5 min"], [3600, "1 h"], [21600, "6 h"], [86400, "24 h"]];

export async function overview(page) {
  const [status, { span, fleet, spend }, latest] = await Promise.all([
    get("api/v1/status"),
    page.isAdmin && get("dashboard/fleet", page.query),
    !page.isAdmin && get("api/v1/containers", { order: "newest", limit: 10 }),
  ]);
  const spans = picker("Time shown", SPANS, span, (chosen) => page.change({ span: chosen, page: 0 }));
  page.title = status.problems.length ? plural(status.problems.length, "problem") : "Overview";
  return [
    h("h1.unseen", "Overview"),
    tiles(status),
    status.problems.length > 0 && card("Problems", null, status.problems.map((p) => problem(p, page))),
    h("div.pair", { "data-key": "pair" }, queue(status), spend && price(spend, status)),
    fleet && fleetCard(fleet, spans, page),
    latest && card("Latest containers", h("a", { href: "#/containers" }, "All"), containerTable(latest.items, page)),
  ];
}

function tiles({ running, waiting, waiting_containers, instances, problems, ok, ...prices }) {
  const tile = (name, figure, remark, tone) =>
    h("div.card.tile", { "data-tone": tone }, h("dt", name), h("dd.figure", figure), h("dd.quiet", remark));
  const states = Object.entries(instances ?? {}).filter(([, n]) => n).sort((a, b) => b[1] - a[1]);
  const oldest = Math.min(...waiting.map((group) => epoch(group.since) ?? Infinity));
  const { price_per_hour: price, max_price_per_hour: cap } = prices;
  return h("dl.tiles", { "data-key": "tiles" },
    tile("Running", count(running.containers), `${plural(running.vcpus, "vCPU")}, ${size(running.ram)}`),
    tile("Waiting", count(waiting_containers), oldest < Infinity && `the oldest for ${duration(now() - oldest)}`),
    instances && tile("VMs", count(states.reduce((sum, [, n]) => sum + n, 0)),
      states.map(([state, n]) => `${count(n)} ${state}`).join(", ")),
    tile("Price per hour", money(price), cap ? `of at most ${money(cap)}` : `${money(24 * price)} a day`),
    tile("Problems", count(problems.length), !problems.length ? "all is well" : ok ? "warnings only" : "see below",
      !problems.length ? "succeeded" : ok ? "hold" : "failed"));
}

const problem = ({ kind, severity, cause, remedy, cloud, user, instances }, page) =>
  h("article.problem", { "data-tone": severity === "error" ? "failed" : "hold" },
    h("h3", words(kind), badge(severity, "inherit"), h("span.quiet", cloud && `cloud ${cloud}`, user && `user ${user}`)),
    h("p", cause),
    h("p.quiet", h("b", "Remedy: "), remedy.split("`").map((part, n) => (n % 2 ? h("code", part) : part))),
    instances.length > 0 && h("p.links", instances.map((id) => h("span", workerLink(id, page.isAdmin)))));

function queue({ waiting, waiting_containers: total }) {
  const groups = waiting.map(({ reason, containers, first, since }) =>
    h("li", h("b", count(containers)), meter(
      first ? h("a", { href: containerUrl(first), title: "Open the first in line" }, reason) : reason,
      since && duration(now() - epoch(since)),
      containers / total)));
  const others = waiting.reduce((left, group) => left - group.containers, total);
  return card("Queue", h("span.quiet", "by why it waits"),
    total ? h("ul.groups", groups, others > 0 && h("li", h("b", count(others)), "for other reasons")) : empty("Nothing waits."));
}

const price = (spend, status) =>
  card("Price per hour", h("span.quiet", h("b", money(spend.spent)), ` spent in ${duration(spend.now - spend.since)}`),
    priceChart(spend, status.max_price_per_hour));

function fleetCard({ items, total, first, per_page, since, now: until }, spans, page) {
  const filter = search("Id, type, cloud or state", page.query.filter, (text) => page.change({ filter: text, page: 0 }));
  const turn = (by) => () => page.change({ page: first / per_page + by });
  const last = first + items.length;
  return card("Fleet", h("div.tools", filter, spans),
    total ? [
      timeline(items, new Scale(since, until)),
      total > per_page && pager(`${count(first + 1)} to ${count(last)} of ${plural(total, "VM")}`, first > 0 && turn(-1), last < total && turn(1)),
    ] : empty(page.query.filter ? "No VM matches." : "No VM has run in this time. They are bought when containers need them."));
}
