// The list of containers.

import { h } from "./dom.js";
import { duration, epoch, moment, money, nameOf, now, plural } from "./format.js";
import { card, containerUrl, empty, pager, picker, search, stateBadge, table } from "./parts.js";
import { get } from "./server.js";

const STATES = [["", "All"], ["Queued", "Queued"], ["Locked,Running", "Running"], ["Complete", "Complete"], ["Cancelled", "Cancelled"]];

export async function containers(page) {
  const { state = "", name = "", cursors = "" } = page.query;
  const trail = cursors.split(",").filter(Boolean);
  const found = await get("api/v1/containers", { state, name, cursor: trail.at(-1), order: "newest", limit: 25 });
  const turn = (to) => () => page.change({ cursors: to.join() });
  page.title = "Containers";
  return [
    h("h1.unseen", "Containers"),
    card("Containers",
      h("div.tools",
        search("Exact name", name, (text) => page.change({ name: text, cursors: "" })),
        picker("State", STATES, state, (chosen) => page.change({ state: chosen, cursors: "" }))),
      containerTable(found.items, page),
      pager(plural(found.total, "container"), trail.length > 0 && turn(trail.slice(0, -1)), found.next && turn([...trail, found.next]))),
  ];
}

export const ranFor = ({ started_at, finished_at }) =>
  started_at && duration((epoch(finished_at) ?? now()) - epoch(started_at));

export function containerTable(items, { isAdmin }) {
  if (!items.length) return empty("No containers.");
  return table(["Name", "State", "Ran for", "Cost", "Submitted", "Remark"], items.map((container) => [
    [h("a", { href: containerUrl(container.uuid) }, nameOf(container)), isAdmin && h("small", container.user)],
    stateBadge(container),
    ranFor(container),
    container.attempts.length > 0 && money(container.cost),
    moment(epoch(container.created_at)),
    h("div.prose.quiet", container.scheduling_status || container.message),
  ]));
}
