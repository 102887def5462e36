// Turns a chat into the messages that the model is sent. A prefill and the request after it must agree to the letter.

import { textOf } from "./chat.js";
import { photoPart } from "./photos.js";

/**
 * @import { Chat } from "./chat.js"
 * @import { Turn } from "./photos.js"
 * @import { Attachment, Message } from "./store.js"
 */

/**
 * The files come first, so that what is prefilled of them stays valid while the user types.
 * @param {string} text
 * @param {Attachment[]} files
 */
export function withFiles(text, files = []) {
  const texts = files.flatMap((file) => ("text" in file ? [`File: ${file.name}\n\n${file.text.trimEnd()}`] : []));
  return [...texts, text].join("\n\n").trimEnd();
}

/**
 * @param {string} text
 * @param {Attachment[]} files
 * @returns {Turn["content"]}
 */
export function contentOf(text, files) {
  const photos = files.flatMap((file) => ("url" in file ? [photoPart(file)] : []));
  return photos.length ? [...photos, { type: "text", text: withFiles(text, files) }] : withFiles(text, files);
}

/**
 * Returns how many of its first messages this history has already had to leave out.
 * @param {Message[]} history
 */
export function firstTurnOf(history) {
  return history.findLast(({ role }) => role === "assistant")?.firstTurn ?? 0;
}

/**
 * @param {Chat} chat
 * @param {Message[]} history
 * @param {number} firstTurn
 * @returns {Turn[]}
 */
export function turnsOf(chat, history, firstTurn) {
  const turns = history.slice(firstTurn).map((message) => ({
    role: message.role,
    content: message.files?.length ? contentOf(textOf(message), message.files) : textOf(message),
  }));
  const system = chat.record.system?.trim();
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

/**
 * Returns what a reply that has filled the context must leave out in order to go on, or null if nothing would help.
 * That is half of the earlier turns. When those are gone, it is half of the reply's own text.
 * @param {Chat} chat
 * @param {Message} reply
 */
export function shortening(chat, reply) {
  const firstTurn = reply.firstTurn ?? 0;
  const earlierPairs = (chat.leadingTo(reply.parent).length - 1 - firstTurn) / 2;
  if (earlierPairs >= 1) return { firstTurn: firstTurn + 2 * Math.ceil(earlierPairs / 2) };
  const skipped = reply.skipped ?? 0;
  const half = Math.floor((textOf(reply).length - skipped) / 2);
  return half ? { skipped: skipped + half } : null;
}
