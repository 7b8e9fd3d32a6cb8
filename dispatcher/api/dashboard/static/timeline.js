// VMs against time: each one's states as a band, and its containers as bars within it.

import { axis, legend, percent } from "./charts.js";
import { h, svg } from "./dom.js";
import { duration, second } from "./format.js";
import { badge, containerUrl, workerLink } from "./parts.js";

const HEIGHT = 30;
const MARGIN = 3;
const LANES_MAX = 8;
const STATES = { booting: "booting", idle: "idle", hold: "held", shutdown: "shutting down" };
const ENDINGS = { running: "running", succeeded: "succeeded", failed: "failed", cancelled: "cancelled" };

export const tone = (ending) => (ending in ENDINGS ? ending : "failed");

export function stateBadges({ state, idle_behavior: intent, problem }) {
  const showsIntent = intent !== "run" && ![intent, "shutdown", "gone"].includes(state);
  return [badge(state, problem ? "failed" : state), showsIntent && badge(intent)];
}

export const timeline = (rows, scale, { named = true, height = HEIGHT } = {}) => [
  h(named ? "div.timeline.named" : "div.timeline",
    axis(scale.labels),
    rows.map((row) => h("div.row", { "data-key": row.id }, named && name(row), track(row, scale, height)))),
  h("div.legends", h("span", "VM"), legend(STATES), h("span", "Container"), legend(ENDINGS)),
];

const name = (row) =>
  h("div.name", { title: row.problem },
    h("div", row.id ? workerLink(row.id) : "on order", h("small", row.instance_type)),
    stateBadges(row));

function track({ moves, stays }, scale, height) {
  const bands = moves.map(([at, state, reason], n) => {
    const end = moves[n + 1]?.[0] ?? scale.until;
    const box = { ...scale.span(at, end), height, "data-tone": state };
    return state !== "gone" && end > scale.since && svg("rect.band", box, svg("title", `${second(at)} ${state}: ${reason}`));
  });
  const ticks = scale.ticks.map((time) => svg("rect.tick", { x: percent(scale.at(time)), width: 1, height }));
  const label = `${stays.length} containers in this time`;
  return svg("svg.lanes", { height, role: "img", "aria-label": label }, ticks, bands, bars(stays, scale, height));
}

function bars(stays, scale, height) {
  const freeAt = [];
  const lanes = stays.map(([start, end]) => {
    const free = freeAt.findIndex((at) => at <= start + 0.5);
    const lane = free < 0 ? freeAt.length : free;
    freeAt[lane] = end ?? Infinity;
    return lane % LANES_MAX;
  });
  const pitch = (height - 2 * MARGIN + 1) / Math.min(LANES_MAX, freeAt.length);
  return stays.map(([start, end, uuid, title, ending], n) => {
    const until = end ?? scale.until;
    const box = { ...scale.span(start, until), y: MARGIN + lanes[n] * pitch, height: pitch - 1 };
    const hasRoom = pitch >= 12 && scale.at(until) - scale.at(start) > 0.045;
    // The worker's page lists these as links, so the keyboard need not wade through them.
    return svg("a", { href: containerUrl(uuid), tabindex: -1, "data-tone": tone(ending) },
      svg("title", `${title || uuid}: ${ending}, ${duration(until - start)}`),
      svg("rect.stay", { ...box, rx: 2 }),
      hasRoom && svg("svg", box, svg("text", { x: 5, y: "50%" }, title)));
  });
}
