// Keeps what has been typed and not sent, for each chat.
//
// It is written at each keystroke, and not to the database, whose writes a reload can cut off. Each tab writes an entry
// of its own, so that two do not overwrite each other. A tab with none shows another's, which may outlive its tab, and
// takes that entry over once the user changes it.

import { newId } from "./chat.js";

/**
 * @typedef {object} Unsent
 * @property {string} text
 * @property {{id: string, text: string, removed: number[], draftFiles: number} | null} edit
 *   The earlier message that is being edited, its new text, which of its files have been taken off, and how many files
 *   were attached to `text` when the edit began
 */

const PREFIX = "edgespec.unsent.";
const WRITER = newId();
/**
 * The entry that this tab shows, by chat.
 * @type {Map<string, string | undefined>}
 */
const shownKeys = new Map();

/** @param {string} chatId */
function keysOf(chatId) {
  return Object.keys(localStorage)
    .filter((key) => key.startsWith(`${PREFIX}${chatId}/`))
    .sort();
}

/**
 * @param {string} chatId
 * @returns {Unsent}
 */
export function loadUnsent(chatId) {
  const keys = keysOf(chatId);
  const key = keys.find((each) => each === sessionStorage.getItem(PREFIX + chatId)) ?? keys.at(-1);
  shownKeys.set(chatId, key);
  return JSON.parse(localStorage.getItem(key ?? "") ?? '{"text": "", "edit": null}');
}

/**
 * This throws if the storage is full.
 * @param {string} chatId
 * @param {Unsent} unsent
 */
export function storeUnsent(chatId, unsent) {
  const key = `${PREFIX}${chatId}/${WRITER}`;
  if (unsent.text || unsent.edit) {
    localStorage.setItem(key, JSON.stringify(unsent));
    sessionStorage.setItem(PREFIX + chatId, key);
  } else {
    localStorage.removeItem(key);
  }
  const shown = shownKeys.get(chatId);
  if (shown && shown !== key) localStorage.removeItem(shown);
  shownKeys.set(chatId, key);
}

/**
 * Returns whether what this tab has typed is still its own. It is not if another tab has gone on from it.
 * If that tab has replaced it instead, it is stored again.
 * @param {string} chatId
 * @param {Unsent} own
 */
export function holdUnsent(chatId, own) {
  const keys = keysOf(chatId);
  if (keys.includes(`${PREFIX}${chatId}/${WRITER}`)) return true;
  const texts = keys.map((key) => JSON.parse(localStorage.getItem(key) ?? "{}").text ?? "");
  if (!own.edit && texts.some((text) => text.includes(own.text))) return false;
  storeUnsent(chatId, own);
  return true;
}

/** @param {string} chatId */
export function deleteUnsent(chatId) {
  for (const key of keysOf(chatId)) localStorage.removeItem(key);
}
