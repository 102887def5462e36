// Has the server render each reply's Markdown, and saves the result with the reply, so that it shows with no server.
//
// While a reply streams, only its last two blocks are sent, since more text can change no earlier one. When it has
// ended, all of it is rendered once more.

import { requestJson } from "./api.js";
import { textOf } from "./chat.js";
import { sleep } from "./dom.js";

/**
 * @import { Chat } from "./chat.js"
 * @import { Message } from "./store.js"
 */

// The server refuses more. The rest of such a reply is shown as it is.
const MAX_CHARACTERS = 200_000;
// Between two renderings of a streaming reply lie this long, and a millisecond for so many characters.
const PAUSE_MS = 300;
const CHARACTERS_PER_MS = 4;
const PAUSE_AFTER_FAILURE_MS = 2000;

/** @type {Set<Message>} */
const waiting = new Set();
// One request runs at a time, so that a long chat cannot take the connections that a reply needs.
let queue = Promise.resolve();

/**
 * @param {Chat} chat
 * @param {Message} reply
 */
export function formatIfStale(chat, reply) {
  const { length = 0, isFinal = false } = reply.formatted ?? {};
  const source = sourceOf(reply);
  const isStale = source.length !== length || (!isFinal && reply.state !== "running");
  if (!(source && isStale) || waiting.has(reply)) return;
  waiting.add(reply);
  queue = queue.then(async () => {
    const pauseMs = await format(chat, reply).catch(() => PAUSE_AFTER_FAILURE_MS);
    sleep(pauseMs).then(() => {
      waiting.delete(reply);
      chat.changed();
    });
  });
}

/** @param {Message} reply */
function sourceOf(reply) {
  return textOf(reply).slice(0, MAX_CHARACTERS).trimEnd();
}

/**
 * Returns how long to wait before the next rendering.
 * @param {Chat} chat
 * @param {Message} reply
 */
async function format(chat, reply) {
  const source = sourceOf(reply);
  const isFinal = reply.state !== "running";
  const earlier = reply.formatted?.blocks ?? [];
  const settled = isFinal ? [] : earlier.slice(0, -2);
  const from = settled.length ? earlier[settled.length].start : 0;
  const text = source.slice(from);

  /** @type {{blocks: {html: string, line: number}[]}} */
  const answer = await requestJson("page/markdown", { text });
  const lineStarts = [0, ...[...text.matchAll(/\r\n?|\n/g)].map((match) => match.index + match[0].length)];
  const blocks = answer.blocks.map(({ html, line }) => ({ html, start: from + lineStarts[line] }));
  reply.formatted = { blocks: [...settled, ...blocks], length: source.length, isFinal };
  chat.changed();
  if (!isFinal) return PAUSE_MS + text.length / CHARACTERS_PER_MS;
  await chat.saveQuietly(reply);
  return 0;
}
