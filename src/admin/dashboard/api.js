// The admin API, which the command line uses too.

import { toast } from "./dom.js";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function request(path, { body, signal } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) };
  const response = await fetch(`api/${path}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Refusal(response.status, reply.error ?? response.statusText);
}

/** A whole number that JavaScript would round keeps its digits. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON ? JSON.rawJSON(context.source) : value,
  );

export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return parse(await (await request(`${path}?${new URLSearchParams(given)}`)).text());
}

/** Says how it went, in the words that `describe` finds for the reply. */
export async function act(path, body, describe) {
  try {
    toast(describe(await (await request(path, { body })).json()));
  } catch (error) {
    toast(error.message, true);
  }
}
