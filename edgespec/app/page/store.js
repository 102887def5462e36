// The browser's database, which holds the chats and the draft model's weights. This is format 2 of a saved chat.
//
// Each message is a record of its own, which names the message before it. So a chat is a tree: to edit, to retry, or to
// write in two tabs at once adds a branch, and overwrites nothing.

/**
 * @typedef {{name: string, text: string}} TextFile
 * @typedef {{name: string, url: string, digest: string}} Photo A JPEG file as a data URL, and its SHA-256 or ""
 * @typedef {TextFile | Photo} Attachment
 * @typedef {"device" | "server_model" | "server_lookup" | boolean} Source Who drafted a text. True does not say who.
 * @typedef {[text: string, source: Source]} Piece
 * @typedef {{html: string, start: number}} Block A top-level block, and where in the text its Markdown starts
 * @typedef {Record<"tokens" | "accepted" | "tokens_per_s" | "rtt_s" | "uplink_bytes" | "energy_j", number>} Figures
 * @typedef {"running" | "stop" | "length" | "context" | "stopped" | "interrupted" | "failed"} ReplyState
 *
 * @typedef {object} ChatRecord
 * @property {string} id
 * @property {number} updated
 * @property {string} [opening] The start of its first message, sent or not
 * @property {string} [title] The name that the user gave it
 * @property {string} [system]
 * @property {number} [temperature]
 * @property {Attachment[]} [files] Attached to the message that has not been sent yet
 *
 * @typedef {object} Message
 * @property {string} id
 * @property {string} chat
 * @property {string} parent The message before it, or "" for a first one
 * @property {"user" | "assistant"} role
 * @property {Piece[]} pieces
 * @property {number} created
 * @property {number} chosen Of the messages with one parent, that which was chosen last is shown.
 * @property {number} revision It rises with each change. A tab that has fallen behind cannot save over a later one.
 * @property {Attachment[]} [files]
 * @property {ReplyState} [state]
 * @property {string} [error]
 * @property {string} [thinking]
 * @property {string} [model]
 * @property {boolean} [alone] Whether the draft model wrote it with no server
 * @property {Figures} [figures]
 * @property {{blocks: Block[], length: number, isFinal: boolean}} [formatted] The text's first `length` characters
 * @property {number} [seed]
 * @property {number} [firstTurn] How many of the messages before it were left out, for want of context
 * @property {number} [skipped] How much of its own text was
 * @property {{attempt: number, id: string, run: string, seen: number}} [request] How far it has read the server's log
 */

/** @type {Promise<IDBDatabase> | null} */
let opening = null;

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open("edgespec", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: "id" }).createIndex("chat", "chat");
    request.result.createObjectStore("weights");
  };
  const database = await resultOf(request);
  // A later release's page must be able to upgrade the database while this tab is open.
  database.onversionchange = () => database.close();
  return database;
}

/**
 * Runs `work` in one transaction on the named stores, and returns its result once that has been committed.
 * @template T
 * @param {string[]} names
 * @param {IDBTransactionMode} mode
 * @param {(...stores: IDBObjectStore[]) => Promise<T>} work
 * @returns {Promise<T>}
 */
async function transact(names, mode, work, isRetry = false) {
  opening ??= open();
  try {
    const transaction = (await opening).transaction(names, mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [result] = await Promise.all([work(...names.map((name) => transaction.objectStore(name))), committed]);
    return result;
  } catch (error) {
    // A phone may close the connection of a page in the background.
    opening = null;
    if (isRetry) throw error;
    return transact(names, mode, work, true);
  }
}

/** @returns {Promise<ChatRecord[]>} */
export function loadChatRecords() {
  return transact(["chats"], "readonly", (chats) => resultOf(chats.getAll()));
}

/**
 * @param {string} id
 * @returns {Promise<[ChatRecord | undefined, Message[]]>}
 */
export function loadChat(id) {
  return transact(["chats", "messages"], "readonly", (chats, messages) =>
    Promise.all([resultOf(chats.get(id)), resultOf(messages.index("chat").getAll(id))]),
  );
}

/**
 * Changes some fields of a chat, and adds the messages. A chat that is not stored yet starts as `record`.
 * @param {ChatRecord} record
 * @param {Partial<ChatRecord>} changes
 * @param {Message[]} added
 */
export function storeChat(record, changes, added) {
  return transact(["chats", "messages"], "readwrite", async (chats, messages) => {
    chats.put({ ...((await resultOf(chats.get(record.id))) ?? record), ...changes });
    for (const message of added) messages.put(message);
  });
}

/**
 * Saves a change to a message, unless its chat has been deleted or another tab has saved a later one.
 * @param {Message} message
 */
export function storeMessage(message) {
  return transact(["chats", "messages"], "readwrite", async (chats, messages) => {
    const [hasChat, stored] = await Promise.all([
      resultOf(chats.count(message.chat)),
      resultOf(messages.get(message.id)),
    ]);
    if (hasChat && !(stored?.revision > message.revision)) messages.put(message);
  });
}

/** @param {string} id */
export function deleteChat(id) {
  return transact(["chats", "messages"], "readwrite", async (chats, messages) => {
    chats.delete(id);
    for (const key of await resultOf(messages.index("chat").getAllKeys(id))) messages.delete(key);
  });
}

/**
 * @param {string} key
 * @returns {Promise<ArrayBuffer | undefined>}
 */
export function loadPiece(key) {
  return transact(["weights"], "readonly", (weights) => resultOf(weights.get(key)));
}

/**
 * @param {string} key
 * @param {ArrayBuffer} piece
 */
export function storePiece(key, piece) {
  return transact(["weights"], "readwrite", (weights) => resultOf(weights.put(piece, key)));
}

export function deletePieces() {
  return transact(["weights"], "readwrite", (weights) => resultOf(weights.clear()));
}
