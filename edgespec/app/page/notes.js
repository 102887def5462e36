// The words that go with a reply: what it waits for, why it ended early, and its figures.

import { element } from "./dom.js";
import { shortening } from "./prompt.js";

/**
 * @import { Chat } from "./chat.js"
 * @import { Figures, Message } from "./store.js"
 * @import { Wait } from "./reply.js"
 */

const SOURCE_NAMES = { device: "this device", server_model: "server's model", server_lookup: "lookup" };

/**
 * @param {Message} reply
 * @param {Wait} wait
 */
export function describeWait(reply, wait) {
  if (wait.retry_after_s) return "The server is busy. Trying again…";
  if (wait.reconnecting) return "Reconnecting…";
  if (wait.queue_place) return `Waiting for the server: number ${wait.queue_place} in the queue`;
  if (wait.prefilled) return `Reading the chat: ${Math.floor(100 * wait.prefilled)}%`;
  return reply.pieces.length || reply.thinking ? "" : "…";
}

/**
 * Returns why a reply is not complete, with the label of a button that goes on, if one can.
 * @param {Chat} chat
 * @param {Message} reply
 * @returns {{text: string, goOn?: string} | null}
 */
export function describeEnd(chat, reply) {
  // The server's messages have the form "cause; next step", and the next step is for a programmer.
  const cause = reply.error?.split(";")[0];
  const isOutOfRoom = reply.state === "length" || (reply.state === "context" && !shortening(chat, reply));
  if (isOutOfRoom && reply.thinking && !reply.pieces.length) {
    return { text: "The model ran out of room while it was still thinking. Retry, or ask something simpler." };
  }
  switch (reply.state) {
    case "stopped":
      return { text: "You stopped this reply.", goOn: "Continue" };
    case "length":
      return { text: "This is as long as the server lets a reply be.", goOn: "Continue" };
    case "interrupted":
      return { text: `This reply is not complete: ${cause}.`, goOn: "Continue" };
    case "failed":
      return { text: `This reply failed: ${reply.error}.` };
    case "context":
      if (!shortening(chat, reply)) {
        return { text: "Your message is longer than the model can work with. Edit it to make it shorter." };
      }
      return {
        text: "This chat has filled the model's context, which is all that it can read at once.",
        goOn: "Go on without the oldest part",
      };
    default:
      return null;
  }
}

/** @param {Message} reply */
export function describeCaveats(reply) {
  const caveats = [];
  if (reply.alone) caveats.push("Written by this device's small model alone.");
  if (reply.firstTurn) caveats.push(`The model no longer reads the first ${reply.firstTurn} messages.`);
  return caveats.join(" ");
}

/**
 * @param {Message} reply
 * @param {Figures} figures
 */
export function describeDrafts(reply, { tokens, accepted, tokens_per_s, rtt_s, uplink_bytes, energy_j }) {
  const parts = [`${tokens_per_s.toFixed(1)} tokens/s`, `${Math.round((100 * accepted) / (tokens || 1))}% drafted`];
  if (rtt_s) parts.push(`${Math.round(1e3 * rtt_s)} ms round trip`);
  if (uplink_bytes) parts.push(`${(uplink_bytes / 1e3).toFixed(1)} kB up`);
  if (energy_j) parts.push(`${energy_j.toFixed(1)} J`);
  const legend = Object.entries(SOURCE_NAMES)
    .filter(([name]) => reply.pieces.some(([, source]) => source === name))
    .flatMap(([className, label]) => [" ", element("mark", { className }, label)]);
  // Non-breaking spaces keep each figure on one line.
  return [parts.map((part) => part.replaceAll(" ", "\u00a0")).join(" · "), ...legend];
}
