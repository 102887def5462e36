// Reads the text files that a user attaches.

/** @import { Attachment } from "./store.js" */

export const MAX_FILES = 8;
const MAX_BYTES = 1_000_000;

/**
 * Throws an Error with words for the user if the file cannot be attached.
 * @param {File} file
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file) {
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
