// The pieces that pages share.

import { h } from "./dom.js";

export const containerUrl = (uuid) => `#/container?${new URLSearchParams({ id: uuid })}`;
export const workerUrl = (id) => `#/worker?${new URLSearchParams({ id })}`;
export const workerLink = (id, isAdmin = true) => (isAdmin ? h("a", { href: workerUrl(id) }, id) : id);

export const card = (title, tools, ...body) =>
  h("section.card", { "aria-label": title, "data-key": title }, h("div.bar", h("h2", title), tools), body);

export const empty = (text) => h("p.empty", text);
export const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text);

export const table = (headings, rows) =>
  h("div.scroll", h("table",
    h("thead", h("tr", headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", rows.map((cells) => h("tr", cells.map((cell, column) =>
      h("td", { "data-heading": headings[column] }, cell)))))));

export const facts = (values) =>
  h("dl.facts", Object.entries(values).map(([name, value]) => value && h("div", h("dt", name), h("dd", value))));

/** `choices` holds pairs of a value and its label. */
export const picker = (label, choices, chosen, choose) =>
  h("div.picker", { role: "group", "aria-label": label }, choices.map(([value, text]) =>
    h("button", { "aria-pressed": String(value === chosen), onclick: () => choose(value) }, text)));

export const search = (label, value, change) =>
  h("input", {
    type: "search", placeholder: label, "aria-label": label, value, autocapitalize: "off",
    oninput: (event) => change(event.target.value),
  });

/** A button that has nothing to do keeps its place in the tab order, and so the focus. */
export const button = (text, act, kind = "plain") =>
  h(`button.${kind}`, { "aria-disabled": String(!act), onclick: act || null }, text);

export const pager = (text, back, forward) =>
  h("div.pager", h("span", text), (back || forward) && [button("Previous", back), button("Next", forward)]);

/** How a container or an attempt ended. */
export function ending({ outcome, exit_code }) {
  if (outcome !== "exited") return badge(outcome.replace("_", " "), outcome === "cancelled" ? outcome : "failed");
  return badge(`exit ${exit_code}`, exit_code ? "failed" : "succeeded");
}

export const stateBadge = (container) => [
  badge(container.state, container.state.toLowerCase()),
  container.outcome && container.outcome !== "cancelled" && ending(container),
];
