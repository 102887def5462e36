// Saves a chat as a Markdown file, with the versions of its messages that are shown.

import { textOf } from "./chat.js";
import { element } from "./dom.js";
import { describeEnd } from "./notes.js";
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
    for (const file of message.files ?? []) {
      if ("url" in file) sections.push(`![photo](${file.url})`);
    }
    sections.push(withFenceClosed(withFiles(textOf(message), message.files)));
    const end = describeEnd(chat, message);
    if (end) sections.push(`*${end.text}*`);
  }
  const href = URL.createObjectURL(new Blob([`${sections.join("\n\n")}\n`], { type: "text/markdown" }));
  const words = title.match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["chat"];
  element("a", { href, download: `${[...words.join(" ")].slice(0, MAX_NAME_LENGTH).join("")}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/**
 * A reply may be cut off inside a code block, which would take in the rest of the file.
 * @param {string} text
 */
function withFenceClosed(text) {
  let open = null;
  for (const [, indent, fence, rest] of text.matchAll(/^( *)(`{3,}|~{3,})([^`\n]*)$/gm)) {
    if (!open) open = { indent, fence };
    else if (fence.startsWith(open.fence) && !rest.trim()) open = null;
  }
  return open ? `${text}\n${open.indent}${open.fence}` : text;
}
