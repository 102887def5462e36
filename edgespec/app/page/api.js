// Requests to the server, with the user's token.

import { authorization } from "./token.js";

// A stream has a heartbeat every two seconds, so after this long its link or its server is dead.
const SILENCE_MS = 6000;
const ANSWER_MS = 15_000;
// A large request gets the time that this upload rate needs on top.
const SLOWEST_BYTES_PER_MS = 10;

/** The server, or a proxy in front of it, has answered with an error status. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {{message: string, code?: string} | undefined} error
   */
  constructor(status, error) {
    const proxysCause =
      status === 413 ? "the chat is too large for the server's proxy" : "the server cannot be reached";
    super(error?.message ?? `${proxysCause} (status ${status})`);
    this.status = status;
    this.code = error?.code;
  }
}

/**
 * Sends a POST, or a GET if there is no body.
 * @param {string} path
 * @param {object | null} body
 * @param {AbortSignal} signal
 */
async function request(path, body, signal) {
  const headers = { authorization: await authorization() };
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers,
    signal,
  });
  if (response.ok) return response;
  // A proxy words its own errors in HTML.
  const refusal = await response.json().catch(() => null);
  throw new Refusal(response.status, refusal?.error);
}

/**
 * @param {string} path
 * @param {object | null} body
 */
export async function requestJson(path, body = null, signal = AbortSignal.timeout(ANSWER_MS)) {
  return (await request(path, body, signal)).json();
}

/**
 * Yields the events of a stream of JSON lines, until it ends. It throws if the stream falls silent, or on `abort`.
 * @param {string} path
 * @param {object} body
 * @param {AbortController} abort
 */
export async function* streamEvents(path, body, abort) {
  let watchdog = setTimeout(() => abort.abort(), SILENCE_MS + JSON.stringify(body).length / SLOWEST_BYTES_PER_MS);
  try {
    const response = await request(path, body, abort.signal);
    const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
    let incomplete = "";
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => abort.abort(), SILENCE_MS);
      const lines = (incomplete + read.value).split("\n");
      incomplete = lines.pop() ?? "";
      for (const line of lines) yield JSON.parse(line);
    }
  } finally {
    clearTimeout(watchdog);
  }
}
