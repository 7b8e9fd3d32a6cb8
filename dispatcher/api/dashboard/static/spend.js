// Spend by day. The report reads the whole history, so it is made once for each visit.

import { barChart, legend, meter } from "./charts.js";
import { h } from "./dom.js";
import { count, day, money, now } from "./format.js";
import { card, empty, table } from "./parts.js";
import { get } from "./server.js";

const DAYS = 30;
const DAY_S = 86400;
const PATIENCE_MS = 600_000;

const date = (at) => new Date(at * 1000).toISOString().slice(0, 10);

export async function spend(page) {
  const days = Array.from({ length: DAYS }, (_, n) => now() - (DAYS - 1 - n) * DAY_S);
  const [report, { budgets }] = await Promise.all([
    get("api/v1/cost", { by: "day", since: date(days[0]) }, PATIENCE_MS),
    get("api/v1/limits"),
  ]);
  const byDate = new Map(report.items.map((item) => [item.key, item]));
  const bars = days.map((at) => [day(at), byDate.get(date(at))?.cost ?? 0, byDate.get(date(at))?.bill ?? 0]);
  const rows = days.filter((at) => byDate.has(date(at))).toReversed().map((at) => {
    const { attempts, cost, bill } = byDate.get(date(at));
    return [day(at), count(attempts), money(cost), money(bill - cost), h("b", money(bill))];
  });
  page.title = "Spend";
  page.isSettled = true;
  return [
    h("h1.unseen", "Spend"),
    card("Spend by day", h("span.quiet", h("b", money(report.bill)), ` in ${DAYS} days, by UTC`),
      barChart("Spend by day; the table below has the figures", bars),
      page.isAdmin && h("div.legends", legend({ running: "containers", idle: "boot, idle and unused room" }))),
    budgets.length > 0 && card("Budgets this month", null, budgets.map(({ user, spent, budget, exhausted }) =>
      meter(user, `${money(spent ?? 0)} of ${money(budget)}`, spent / budget, exhausted))),
    card("Days", null, rows.length ? table(["Day", "Attempts", "Containers", "Overheads", "Bill"], rows) : empty("Nothing was spent.")),
  ];
}
