// One chat in memory: its tree of messages, kept in step with the database and with the browser's other tabs.

import { showProblem } from "./dom.js";
import { preferences } from "./preferences.js";
import { deleteChat, loadChat, storeChat, storeMessage } from "./store.js";

/** @import { ChatRecord, Message } from "./store.js" */

const OPENING_LENGTH = 100;
const CANNOT_SAVE =
  "This chat cannot be saved, since the browser's storage is full or off. Export it, or delete others.";

/**
 * A tab has one object for each chat, so a reply goes on while another chat is open.
 * @type {Map<string, Chat>}
 */
const chats = new Map();
const otherTabs = new BroadcastChannel("edgespec.chats");
otherTabs.addEventListener("message", ({ data: id }) => chats.get(id)?.reload());

/** @param {Message} message */
export function textOf(message) {
  return message.pieces.map(([text]) => text).join("");
}

/** @param {string} text */
export function openingOf(text) {
  return text.trim().slice(0, OPENING_LENGTH);
}

export function newId() {
  return `${Date.now()}.${crypto.getRandomValues(new Uint32Array(2)).join("")}`;
}

/** It fires "change" whenever there is something new to show, and "delete" when it has been deleted. */
export class Chat extends EventTarget {
  /** @type {ChatRecord} */
  record;
  /** @type {Map<string, Message>} */
  messages = new Map();
  /**
   * The replies that this tab reads from the server itself, by id, each with what it waits for.
   * @type {Map<string, import("./reply.js").Following>}
   */
  following = new Map();
  #isStored = false;
  /**
   * What could not be stored. It is tried again with each later change, since later messages hang from these.
   * @type {{changes: Partial<ChatRecord>, messages: Message[]} | null}
   */
  #unsaved = null;

  /** The chats that this tab has open, which include any that could not be stored. */
  static get records() {
    return [...chats.values()].map((chat) => chat.record);
  }

  /** @param {string} id A chat that does not exist is made, and is stored once it has anything in it. */
  static async open(id) {
    const chat = chats.get(id) ?? new Chat(id);
    chats.set(id, chat);
    await chat.reload();
    return chat;
  }

  /** @param {string} id */
  constructor(id) {
    super();
    const { system, temperature } = preferences();
    this.record = { id, updated: Date.now(), system, temperature };
  }

  /** The messages that are shown, in order. */
  get branch() {
    /** @type {Map<string, Message>} */
    const shownAfter = new Map();
    for (const message of [...this.messages.values()].sort((first, second) => first.chosen - second.chosen)) {
      shownAfter.set(message.parent, message);
    }
    const branch = [];
    for (let next = shownAfter.get(""); next; next = shownAfter.get(next.id)) branch.push(next);
    return branch;
  }

  /**
   * Returns the messages that lead to the one with this id, and that one.
   * @param {string} id
   */
  leadingTo(id) {
    const messages = [];
    for (let last = this.messages.get(id); last; last = this.messages.get(last.parent)) messages.unshift(last);
    return messages;
  }

  /**
   * Chooses the versions that lead to the message with this id, so that it is shown.
   * @param {string} id
   */
  reveal(id) {
    for (const message of this.leadingTo(id)) {
      if (this.branch.includes(message)) continue;
      message.chosen = Date.now();
      this.save(message);
    }
  }

  /**
   * Returns all versions of a message, oldest first.
   * @param {Message} message
   */
  versionsOf(message) {
    const versions = [...this.messages.values()].filter(({ parent }) => parent === message.parent);
    return versions.sort((first, second) => first.created - second.created);
  }

  /**
   * Makes a message, which `update` then adds.
   * @param {string} parent
   * @param {Pick<Message, "role" | "pieces"> & Partial<Message>} fields
   * @returns {Message}
   */
  compose(parent, fields) {
    const now = Date.now();
    return { id: newId(), chat: this.record.id, parent, created: now, chosen: now, revision: 0, ...fields };
  }

  /**
   * Returns whether the change is safe in the database.
   * @param {Partial<ChatRecord>} changes
   * @param {Message[]} added
   */
  async update(changes, added = []) {
    Object.assign(this.record, changes);
    for (const message of added) this.messages.set(message.id, message);
    const all = {
      changes: { ...this.#unsaved?.changes, ...changes },
      messages: [...(this.#unsaved?.messages ?? []), ...added],
    };
    this.#unsaved = all;
    const isSafe = await this.#announce(storeChat(this.record, all.changes, all.messages));
    this.#isStored ||= isSafe;
    if (isSafe && this.#unsaved === all) this.#unsaved = null;
    return isSafe;
  }

  /** @param {Message} message */
  save(message) {
    message.revision++;
    return this.#unsaved ? this.update({}, [message]) : this.#announce(storeMessage(message));
  }

  /**
   * Makes a message what another tab has since saved, if one has.
   * @param {Message} message
   */
  async catchUp(message) {
    const [, messages] = await loadChat(this.record.id).catch(() => [null, null]);
    const stored = messages?.find(({ id }) => id === message.id);
    if (stored && stored.revision > message.revision) Object.assign(message, stored);
  }

  /**
   * Saves a reply that is streaming. The other tabs need not hear of that, since they read the same stream.
   * @param {Message} message
   */
  saveQuietly(message) {
    return storeMessage(message).catch(() => showProblem(CANNOT_SAVE));
  }

  async delete() {
    await this.#announce(deleteChat(this.record.id));
    this.#forget();
  }

  changed() {
    this.dispatchEvent(new Event("change"));
  }

  /** Takes in what other tabs have saved. */
  async reload() {
    const stored = await loadChat(this.record.id).catch(() => showProblem(CANNOT_SAVE));
    if (!stored) return;
    const [record, messages] = stored;
    if (!record && this.#isStored) this.#forget();
    if (!record) return;
    this.#isStored = true;
    this.record = { ...record, ...this.#unsaved?.changes };
    for (const message of messages) {
      const own = this.messages.get(message.id);
      if (!own) this.messages.set(message.id, message);
      else if (message.revision > own.revision && !this.following.has(own.id)) Object.assign(own, message);
    }
    this.changed();
  }

  /** @param {Promise<void>} writing */
  async #announce(writing) {
    this.changed();
    try {
      await writing;
    } catch {
      showProblem(CANNOT_SAVE);
      return false;
    }
    otherTabs.postMessage(this.record.id);
    return true;
  }

  #forget() {
    chats.delete(this.record.id);
    for (const following of this.following.values()) following.stop();
    this.dispatchEvent(new Event("delete"));
  }
}
