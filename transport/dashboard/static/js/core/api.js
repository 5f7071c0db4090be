// Calls to the public API, with the user's own token.

import { noteServerTime } from "./format.js";
import { forgetToken, keepToken, session } from "./session.js";

const BASE = new URL("../api/v1/", location.href);
const PATIENCE_MS = 30_000;
const HAS_VALUES = /^(jobs|workflows)\/[^/]+(\/context)?$/;
const LONG_NUMBER = /(?:^|[:,[])-?\d{16}/;

export class ApiError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** An integer that a double would round is kept as its digits, which JSON.stringify writes back. */
function parse(text) {
  if (!LONG_NUMBER.test(text)) return JSON.parse(text);
  const exact = (_, value, { source }) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(source) : value;
  return JSON.parse(text, exact);
}

/** A template tag that escapes each value as one segment of a path. */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

async function call(method, where, query, body, token = session.token) {
  const url = new URL(where, BASE);
  for (const [key, value] of Object.entries({ view: "full", ...query })) {
    if (value !== undefined && value !== null) url.searchParams.set(key, value);
  }
  const headers = { Authorization: `Bearer ${token}`, ...(body && { "Content-Type": "application/json" }) };
  let reply, text;
  try {
    reply = await fetch(url, {
      method,
      headers,
      body,
      cache: "no-store",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    noteServerTime(reply.headers.get("Date"));
    text = await reply.text();
  } catch {
    throw new ApiError(0, "The server does not answer.");
  }
  if (reply.ok) return text ? parse(text) : null;
  const error = new ApiError(reply.status, explain(reply, text));
  if (reply.status === 401 && token === session.token) forgetToken(error.message);
  throw error;
}

function explain(reply, text) {
  if (!reply.headers.has("Callboard-Error")) return `The server answered ${reply.status}.`;
  const denied = reply.status === 401 || reply.status === 403;
  const cause = (denied && reply.headers.get("Callboard-Reason")) || JSON.parse(text).error;
  const words = cause.replace(/^(conflict|validation error): /, "");
  return words[0].toUpperCase() + words.slice(1);
}

/** Large values come as references, which `getBlob` loads when they are asked for. */
export const get = (where, query) =>
  call("GET", where, HAS_VALUES.test(where) ? { load: false, ...query } : query);
export const remove = (where) => call("DELETE", where);

export async function getBlob(link) {
  const url = new URL(path`blobs/${link.split(":")[1]}`, BASE);
  const reply = await fetch(url, { headers: { Authorization: `Bearer ${session.token}` } });
  if (!reply.ok) throw new ApiError(reply.status, explain(reply, await reply.text()));
  return reply.blob();
}

/** A body that is a string is JSON already. */
export const post = (where, body) =>
  call("POST", where, {}, typeof body === "string" ? body : JSON.stringify(body));

/** Null if there is no such thing, as when retention has deleted it. */
export function getIfKept(where) {
  return get(where).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
}

export async function count(where, query) {
  return (await get(where, { ...query, limit: 1, include_total: true })).total;
}

/** Finds ids by prefix, by listing from a cursor just below the first id that could match. */
export async function listById(where, start, limit) {
  if (!/^[0-9a-f]{8,24}$/.test(start) || /^0+$/.test(start)) return [];
  const cursor = (BigInt(`0x${start.padEnd(24, "0")}`) - 1n).toString(16).padStart(24, "0");
  const { items } = await get(where, { cursor, order_by: "created_at ASC", limit });
  return items.filter((item) => item.id.startsWith(start));
}

export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new ApiError(401, "A token has no spaces, and only ASCII characters");
  const { tenant, access } = await call("GET", "whoami", {}, undefined, token);
  keepToken(token);
  Object.assign(session, { tenant, readOnly: access !== "read_write", notice: null });
}
