// Requests. Paths are relative, so the dashboard also works below a proxy's prefix.

const TIMEOUT_MS = 15_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function request(method, path, fields = {}, timeoutMs = TIMEOUT_MS) {
  const query = new URLSearchParams(Object.entries(fields).filter(([, v]) => v !== "" && v != null));
  const options = { method, signal: AbortSignal.timeout(timeoutMs) };
  const reply = await (method === "GET"
    ? fetch(`${path}?${query}`, options)
    : fetch(path, { ...options, body: query.size ? query : null }));
  if (reply.ok) return reply;
  const { errors } = await reply.json().catch(() => ({ errors: [reply.statusText] }));
  throw new Refusal(reply.status, errors.join("; "));
}

export const get = async (...parts) => (await request("GET", ...parts)).json();
export const containerPath = (uuid) => `api/v1/containers/${encodeURIComponent(uuid)}`;
