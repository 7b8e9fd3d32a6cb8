// The buttons that change something.

import { h, update } from "./dom.js";
import { nameOf, plural } from "./format.js";
import { button } from "./parts.js";
import { containerPath, request } from "./server.js";

const OWNED = "It is a static host, so it is not destroyed. Its containers are retried though they may \
still run there: this waives the promise that none runs in two places at once.";

export function workerButtons(worker, page) {
  const { id, owned, idle_behavior: intent } = worker;
  const order = (verb, done, warning) => async () => {
    if (warning && !(await confirmed(`${verb} ${id}?`, warning, verb))) return;
    const path = `arvados/v1/dispatch/instances/${verb.toLowerCase()}`;
    page.act(request("POST", path, { instance_id: id, reason: "from the dashboard" }), `${id} ${done}.`);
  };
  const drains = !owned && "It takes no new work, and is destroyed once it is empty.";
  const kills = `It is destroyed now. Its ${plural(worker.containers.length, "container")} will be lost, \
and tried again if they have attempts left.`;
  return h("div.buttons",
    button("Run", intent !== "run" && order("Run", "takes work again")),
    button("Hold", intent !== "hold" && order("Hold", "is held")),
    button("Drain", intent !== "drain" && order("Drain", "is draining", drains)),
    button("Kill", order("Kill", "is being shut down", owned ? OWNED : kills), "danger"));
}

export function cancelButton(container, page) {
  const { uuid } = container;
  const warning = "It ends for good, and so does whatever needs it to succeed.";
  const cancel = async () => {
    if (!(await confirmed(`Cancel ${nameOf(container)}?`, warning, "Cancel it"))) return;
    page.act(request("POST", `${containerPath(uuid)}/cancel`), `${uuid} is being cancelled.`);
  };
  return h("div.buttons", button("Cancel", cancel, "danger"));
}

function confirmed(question, warning, verb) {
  const dialog = document.querySelector("dialog");
  update(dialog, [
    h("h2", { id: "question" }, question),
    h("p", warning),
    h("div.buttons",
      button("Leave it", () => dialog.close("")),
      button(verb, () => dialog.close("yes"), "destroy")),
  ]);
  dialog.returnValue = "";
  dialog.showModal();
  // The event of the last question's closing may come only now, and is no answer to this one.
  return new Promise((resolve) => (dialog.onclose = () => dialog.open || resolve(dialog.returnValue === "yes")));
}
