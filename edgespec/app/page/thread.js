// The list of the open chat's messages. It follows a streaming reply, unless the user has scrolled away from it.

import { find } from "./dom.js";
import { ReplyView, UserView } from "./message-view.js";

/**
 * @import { Chat } from "./chat.js"
 * @import { Message } from "./store.js"
 */

const FOLLOW_WITHIN_PX = 40;
// Painting more often would only take the processor from the draft model.
const PAINT_PERIOD_MS = 80;

const list = find("messages", HTMLElement);
const draftsSwitch = find("details", HTMLInputElement);

export class Thread {
  #chat;
  #edit;
  /** @type {Map<string, UserView | ReplyView>} */
  #views = new Map();
  #paintedAt = 0;
  #timer = 0;
  #height = list.clientHeight;

  /**
   * @param {Chat} chat
   * @param {(message: Message) => void} edit
   * @param {AbortSignal} closed
   */
  constructor(chat, edit, closed) {
    this.#chat = chat;
    this.#edit = edit;
    chat.addEventListener("change", () => this.#schedulePaint(), { signal: closed });
    draftsSwitch.addEventListener("change", () => this.#paint(), { signal: closed });
    closed.addEventListener("abort", () => clearTimeout(this.#timer));
    const resizes = new ResizeObserver(() => this.#onResize());
    resizes.observe(list);
    closed.addEventListener("abort", () => resizes.disconnect());
    this.#paint();
    this.scrollToEnd();
  }

  scrollToEnd() {
    list.scrollTop = list.scrollHeight;
  }

  /** The keyboard, or a message box that grows, must not cover the end of the chat. */
  #onResize() {
    const wasAtEnd = list.scrollHeight - list.scrollTop - this.#height < FOLLOW_WITHIN_PX;
    this.#height = list.clientHeight;
    if (wasAtEnd) this.scrollToEnd();
  }

  #schedulePaint() {
    this.#timer ||= setTimeout(() => this.#paint(), this.#paintedAt + PAINT_PERIOD_MS - performance.now());
  }

  #paint() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    this.#paintedAt = performance.now();
    const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < FOLLOW_WITHIN_PX;
    const branch = this.#chat.branch;
    const conditions = { showsDrafts: draftsSwitch.checked, isBusy: branch.at(-1)?.state === "running" };
    for (const [index, message] of branch.entries()) {
      const view = this.#viewOf(message);
      view.show(conditions);
      if (list.children[index] !== view.node) list.insertBefore(view.node, list.children[index] ?? null);
    }
    for (const extra of [...list.children].slice(branch.length)) extra.remove();
    if (wasAtEnd) this.scrollToEnd();
  }

  /** @param {Message} message */
  #viewOf(message) {
    let view = this.#views.get(message.id);
    view ??=
      message.role === "user" ? new UserView(this.#chat, message, this.#edit) : new ReplyView(this.#chat, message);
    this.#views.set(message.id, view);
    return view;
  }
}
