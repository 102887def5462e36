// Keeps what has been typed and not sent, for each chat.
//
// It is written at each keystroke, and not to the database, whose writes a reload can cut off. Each tab has its own
// copy, so that two do not overwrite each other. The copy that all tabs share outlives a tab that is closed.

/**
 * @typedef {object} Unsent
 * @property {string} text
 * @property {{id: string, text: string, removed: number[]} | null} edit
 *   The earlier message that is being edited, its new text, and which of its files have been taken off
 */

const PREFIX = "edgespec.unsent.";

/**
 * @param {string} chatId
 * @returns {Unsent}
 */
export function loadUnsent(chatId) {
  const saved = sessionStorage.getItem(PREFIX + chatId) ?? localStorage.getItem(PREFIX + chatId);
  return saved ? JSON.parse(saved) : { text: "", edit: null };
}

/**
 * This throws if the storage is full.
 * @param {string} chatId
 * @param {Unsent} unsent
 */
export function storeUnsent(chatId, unsent) {
  const key = PREFIX + chatId;
  const json = JSON.stringify(unsent);
  const previous = sessionStorage.getItem(key) ?? localStorage.getItem(key);
  if (unsent.text || unsent.edit) {
    sessionStorage.setItem(key, json);
    localStorage.setItem(key, json);
    return;
  }
  sessionStorage.removeItem(key);
  if (localStorage.getItem(key) === previous) localStorage.removeItem(key);
}

/** @param {string} chatId */
export function deleteUnsent(chatId) {
  sessionStorage.removeItem(PREFIX + chatId);
  localStorage.removeItem(PREFIX + chatId);
}
