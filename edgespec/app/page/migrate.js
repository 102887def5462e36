// Moves chats of format 1 into the database. Each was one entry of localStorage: { id, messages }, where a message had
// a role and pieces, and a reply might have thinking, figures, alone, and `cut` if it had filled the context.

import { openingOf, textOf } from "./chat.js";
import { storeChat } from "./store.js";

/** @import { Message } from "./store.js" */

const PREFIX = "edgespec.chat.1.";

/** An entry is removed only once its chat is in the database. One that is damaged is left as it is. */
export async function migrateChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  await Promise.allSettled(keys.map(migrateChat));
}

/** @param {string} key */
async function migrateChat(key) {
  const id = key.slice(PREFIX.length);
  // An id started with the time.
  const created = Number.parseInt(id, 10) || 0;
  /** @type {(Message & {cut?: boolean})[]} */
  const saved = JSON.parse(localStorage.getItem(key) ?? "").messages;
  const messages = saved.map(({ cut, ...message }, index) => {
    /** @type {Message} */
    const migrated = { ...message, id: `${id}.${index}`, chat: id, created, chosen: created, revision: 0 };
    migrated.parent = index ? `${id}.${index - 1}` : "";
    if (message.role === "assistant") migrated.state = cut ? "context" : "stop";
    return migrated;
  });
  const [first] = messages.map(textOf); // This throws if any message is malformed.
  await storeChat({ id, updated: created, opening: openingOf(first) }, {}, messages);
  localStorage.removeItem(key);
}
