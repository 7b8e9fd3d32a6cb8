// The end of a log, kept up to date. Each refresh asks for what follows the last byte that it has.

import { h } from "./dom.js";
import { size } from "./format.js";
import { card, empty, picker } from "./parts.js";
import { containerPath, request } from "./server.js";

const KEPT_BYTES = 256 * 1024;
const COLOUR_CODES = /\x1b\[[0-9;]*[mK]/g;

let tail;

export async function logCard({ uuid, original, attempts: own }, page) {
  const attempts = original ? [{ ...original, id: uuid, number: 1, outcome: "exited" }] : own;
  const { stream = "stdout", attempt: number = String(attempts.length) } = page.query;
  const attempt = attempts[number - 1];
  if (!attempt) return card("Log", null, empty("There is no log until it starts."));
  const path = `${containerPath(uuid)}/logs/${stream === "stderr" ? stream : "stdout"}`;
  if (tail?.path !== path || tail.attempt.id !== attempt.id) tail = new Tail(path, attempt);
  const shown = tail;
  await shown.catchUp(attempt.outcome ? attempt[`${stream}_bytes`] : null);
  const numbers = attempts.slice(-8).map((each) => [String(each.number), `No. ${each.number}`]);
  return card("Log",
    h("div.tools",
      attempts.length > 1 && picker("Attempt", numbers, number, (chosen) => page.change({ attempt: chosen })),
      picker("Stream", [["stdout", "stdout"], ["stderr", "stderr"]], stream, (chosen) => page.change({ stream: chosen })),
      h("a", { href: `${path}?attempt=${attempt.number}`, download: `${uuid}.${stream}.txt` }, "Download")),
    h("div.log", { tabindex: 0, role: "region", "aria-label": stream }, h("pre", shown.text || h("i", "Nothing was written here."))),
    shown.offset > KEPT_BYTES && h("p.quiet", `This is the end of ${size(shown.offset)}.`),
    shown.failure && h("p.quiet", `The rest cannot be read now: ${shown.failure}`));
}

class Tail {
  offset = 0;
  #text = "";
  #decoder = new TextDecoder();

  constructor(path, attempt) {
    Object.assign(this, { path, attempt });
  }

  /** A line that was rewritten after a carriage return shows as a terminal would leave it. */
  get text() {
    const lines = this.#text.replace(COLOUR_CODES, "").split(/\r?\n/);
    return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
  }

  /** `total` is known once the attempt is over. */
  async catchUp(total) {
    this.failure = null;
    if (this.offset === total) return;
    try {
      let start = this.offset;
      let bytes = await this.#read(start, KEPT_BYTES);
      if (bytes.length > KEPT_BYTES) {
        start = Math.max(start, total ? total - KEPT_BYTES : await this.#nearEnd());
        bytes = await this.#read(start, KEPT_BYTES);
      }
      if (start < this.offset) return; // An earlier visit's read has overtaken this one.
      if (start > this.offset) this.#text = "";
      this.offset = start + bytes.length;
      this.#text = (this.#text + this.#decoder.decode(bytes, { stream: true })).slice(-KEPT_BYTES);
    } catch (error) {
      this.failure = error.message;
    }
  }

  /** A live log does not tell its size, and may be too long to read through. */
  async #nearEnd() {
    const reaches = async (offset) => (await this.#read(offset, 0)).length > 0;
    let [known, stride] = [this.offset, KEPT_BYTES];
    while (await reaches(known + stride)) [known, stride] = [known + stride, 2 * stride];
    while ((stride /= 2) >= KEPT_BYTES) if (await reaches(known + stride)) known += stride;
    return Math.max(0, known - KEPT_BYTES / 2);
  }

  /** Stops once it has more than `most` bytes. */
  async #read(offset, most) {
    const reader = (await request("GET", this.path, { attempt: this.attempt.number, offset })).body.getReader();
    const chunks = [];
    for (let length = 0; length <= most; length += chunks.at(-1).length) {
      const { value, done } = await reader.read();
      if (done) break;
      chunks.push(value);
    }
    reader.cancel();
    return new Uint8Array(await new Blob(chunks).arrayBuffer());
  }
}
