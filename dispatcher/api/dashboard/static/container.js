// A container's page.

import { cancelButton } from "./actions.js";
import { meter } from "./charts.js";
import { ranFor } from "./containers.js";
import { h } from "./dom.js";
import { count, duration, epoch, moment, money, nameOf, now, size } from "./format.js";
import { logCard } from "./log.js";
import { badge, card, empty, ending, facts, stateBadge, table, workerLink } from "./parts.js";
import { containerPath, get } from "./server.js";

export async function container(page) {
  const it = await get(containerPath(page.query.id));
  const remark = it.scheduling_status || it.message || (it.not_reused && `Not reused: ${it.not_reused}`);
  page.title = nameOf(it);
  return [
    h("div.bar.heading", h("h1", page.title), h("div", { role: "status" }, stateBadge(it)),
      !it.outcome && !page.isArvados && cancelButton(it, page)),
    remark && h("p.remark", { "data-key": "remark" }, remark),
    h("div.pair", { "data-key": "pair" }, card("Request", null, request(it)), card("Use against request", null, use(it))),
    card("Attempts", null, attempts(it, page)),
    !page.isArvados && (await logCard(it, page)),
  ];
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

const request = (it) => [
  h("pre.command", it.command.map(quoted).join(" ")),
  facts({
    UUID: it.uuid,
    Image: it.image,
    User: it.user,
    Priority: String(it.priority),
    Submitted: moment(epoch(it.created_at)),
    Cost: money(it.cost),
    Scratch: it.scratch > 0 && size(it.scratch),
    GPUs: it.gpus > 0 && it.gpus,
  }),
];

function use(it) {
  const last = it.attempts.findLast((attempt) => attempt.peak_ram !== null || attempt.cpu_seconds !== null);
  const seconds = last?.started_at && epoch(last.finished_at) - epoch(last.started_at);
  const vcpus = seconds && last.cpu_seconds !== null ? last.cpu_seconds / seconds : null;
  const ram = last?.ram || it.ram;
  const against = (label, used, asked, format) =>
    meter(label, used == null ? `${format(asked)} asked for` : `${format(used)} of ${format(asked)}`, used / asked, used >= asked);
  const ranS = it.started_at && (epoch(it.finished_at) ?? now()) - epoch(it.started_at);
  return [
    against("Mean vCPUs", vcpus, it.vcpus, count),
    against("Peak RAM", last?.peak_ram, ram, size),
    it.timeout && against("Time", ranS, it.timeout, duration),
    h("p.quiet", last ? `As measured in attempt ${last.number}.` : "Use is measured when an attempt ends."),
  ];
}

function attempts(it, page) {
  if (it.reused_from) return empty(`None: it reuses the success of ${it.reused_from}.`);
  if (!it.attempts.length) return empty(it.outcome ? "It never started." : "None yet.");
  return table(["No.", "Instance", "Outcome", "Began", "Ran for", "Cost", "Remark"], it.attempts.map((attempt) => [
    attempt.number,
    [workerLink(attempt.instance, page.isAdmin), h("small", attempt.instance_type)],
    attempt.outcome ? ending(attempt) : badge(attempt.started_at ? "running" : "starting", "running"),
    moment(epoch(attempt.locked_at)),
    ranFor(attempt),
    money(attempt.cost),
    h("div.prose.quiet", attempt.message || attempt.reason),
  ]));
}
