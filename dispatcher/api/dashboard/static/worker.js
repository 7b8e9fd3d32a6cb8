// A worker's page, which outlasts the VM.

import { workerButtons } from "./actions.js";
import { Scale, meter } from "./charts.js";
import { h } from "./dom.js";
import { count, duration, moment, money, size } from "./format.js";
import { badge, card, containerUrl, empty, facts, table } from "./parts.js";
import { get } from "./server.js";
import { stateBadges, timeline, tone } from "./timeline.js";

export async function worker(page) {
  const it = await get("dashboard/worker", { id: page.query.id });
  const [born, end] = [it.moves[0][0], it.gone_at ?? it.now];
  const isOver = it.state === "gone";
  page.title = it.id;
  page.isSettled = isOver;
  return [
    h("div.bar.heading", h("h1", it.id), h("div", { role: "status" }, stateBadges(it)),
      !isOver && it.state !== "shutdown" && workerButtons(it, page)),
    it.problem && h("p.remark", { "data-key": "remark", "data-tone": "failed" }, it.problem),
    h("div.pair", { "data-key": "pair" },
      card("VM", null, facts({
        Type: it.instance_type,
        Cloud: it.cloud,
        Address: it.address,
        Image: it.image,
        "Price per hour": money(it.price),
        Billed: `${money(it.bill)} for ${duration(end - born)}`,
      })),
      !isOver && card("Given to containers", null,
        meter("vCPUs", `${count(it.used_vcpus)} of ${it.vcpus}`, it.used_vcpus / it.vcpus),
        meter("RAM", `${size(it.used_ram)} of ${size(it.ram)}`, it.used_ram / it.ram))),
    card("Timeline", null, timeline([it], new Scale(born, Math.max(end, born + 1)), { named: false, height: 72 })),
    card("History", null, table(["When", "State", "Why"],
      it.moves.toReversed().map(([at, state, reason]) => [moment(at), badge(state), h("div.prose", reason)]))),
    card("Containers", null, it.stays.length ? stays(it) : empty("None of late.")),
  ];
}

const stays = (it) =>
  table(["Name", "Outcome", "Began", "Stayed for"], it.stays.toReversed().map(([start, end, uuid, name, ending]) => [
    h("a", { href: containerUrl(uuid) }, name || uuid),
    badge(ending.replace("_", " "), tone(ending)),
    moment(start),
    duration((end ?? it.now) - start),
  ]));
