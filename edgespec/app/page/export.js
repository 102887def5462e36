// Saves a chat as a Markdown file, with the versions of its messages that are shown.

import { textOf } from "./chat.js";
import { element } from "./dom.js";
import { withFiles } from "./prompt.js";

/** @import { Chat } from "./chat.js" */

const MAX_NAME_LENGTH = 40;
const DOWNLOAD_MS = 60_000;

/**
 * @param {Chat} chat
 * @param {string} title
 */
export function exportChat(chat, title) {
  const sections = [`# ${title.replace(/\s+/g, " ")}`];
  if (chat.record.system) sections.push("## System prompt", chat.record.system);
  for (const message of chat.branch) {
    sections.push(message.role === "user" ? "## You" : `## ${message.model || "Assistant"}`);
    if (message.thinking) sections.push(message.thinking.trim().replace(/^/gm, "> "));
    sections.push(withFiles(textOf(message), message.files));
  }
  const href = URL.createObjectURL(new Blob([`${sections.join("\n\n")}\n`], { type: "text/markdown" }));
  const words = title.match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["chat"];
  element("a", { href, download: `${[...words.join(" ")].slice(0, MAX_NAME_LENGTH).join("")}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}
