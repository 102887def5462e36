// Reads the files that a user attaches, and shows them.

import { element } from "./dom.js";
import { isPhoto, readPhoto } from "./photos.js";

/** @import { Attachment } from "./store.js" */

export const MAX_FILES = 8;
const MAX_BYTES = 1_000_000;

/**
 * Throws an Error with words for the user if the file cannot be attached.
 * @param {File} file
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file) {
  if (isPhoto(file)) return readPhoto(file);
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over 1 MB. Attach the part that matters.`);
  // Unlike `file.text()`, this follows a byte order mark, which a UTF-16 file from Windows has.
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsText(file);
  });
  if (typeof reader.result !== "string") throw new Error(`${file.name} cannot be read. Attach it again.`);
  if (reader.result.includes("\0") || reader.result.includes("\ufffd")) {
    throw new Error(`${file.name} is not a text file in UTF-8. Save it as one, or paste its text.`);
  }
  if (!reader.result.trim()) throw new Error(`${file.name} is empty.`);
  return { name: file.name, text: reader.result.replace(/\r\n?/g, "\n") };
}

/**
 * Returns what shows the file in a message.
 * @param {Attachment} file
 */
export function viewOf(file) {
  if ("url" in file) return element("img", { className: "photo", src: file.url, alt: file.name });
  return element("details", { className: "file" }, element("summary", {}, file.name), element("pre", {}, file.text));
}
