// Shows one message with its buttons. A view keeps its nodes, so that a tap is not lost while a reply streams.

import { viewOf } from "./attachments.js";
import { textOf } from "./chat.js";
import { button, copyText, element } from "./dom.js";
import { formatIfStale } from "./formatting.js";
import { describeCaveats, describeDrafts, describeEnd, describeWait } from "./notes.js";
import { composeReply, goOn } from "./reply.js";
import { TextView } from "./text-view.js";

/**
 * @import { Chat } from "./chat.js"
 * @import { Message } from "./store.js"
 * @typedef {{showsDrafts: boolean, isBusy: boolean}} Conditions `isBusy` says that the chat has a running reply.
 */

/**
 * @param {HTMLElement} node
 * @param {string} text
 */
function showIfAny(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

/** The row of buttons under a message: to copy it, to make another version, and to go through its versions. */
class Actions {
  node;
  #chat;
  #message;
  #again;
  #place = element("span");
  #previous = button("‹", () => this.#choose(-1), { ariaLabel: "Previous version" });
  #next = button("›", () => this.#choose(1), { ariaLabel: "Next version" });
  #versions = element("span", {}, this.#previous, this.#place, this.#next);

  /**
   * @param {Chat} chat
   * @param {Message} message
   * @param {HTMLButtonElement} again
   */
  constructor(chat, message, again) {
    this.#chat = chat;
    this.#message = message;
    this.#again = again;
    const copy = button("Copy", () => copyText(textOf(message), copy));
    this.node = element("div", { className: "actions" }, copy, again, this.#versions);
  }

  /** @param {boolean} isBusy */
  show(isBusy) {
    const versions = this.#chat.versionsOf(this.#message);
    const index = versions.indexOf(this.#message);
    this.#again.disabled = isBusy;
    this.#versions.hidden = versions.length === 1;
    showIfAny(this.#place, `${index + 1}/${versions.length}`);
    this.#previous.disabled = index === 0;
    this.#next.disabled = index === versions.length - 1;
  }

  /** @param {number} step */
  #choose(step) {
    const versions = this.#chat.versionsOf(this.#message);
    const chosen = versions[versions.indexOf(this.#message) + step];
    chosen.chosen = Date.now();
    this.#chat.save(chosen);
  }
}

export class UserView {
  node;
  #actions;

  /**
   * @param {Chat} chat
   * @param {Message} message
   * @param {(message: Message) => void} edit
   */
  constructor(chat, message, edit) {
    const files = (message.files ?? []).map(viewOf);
    const bubble = element(
      "div",
      { className: "bubble" },
      ...files,
      element("div", { className: "text" }, textOf(message)),
    );
    this.#actions = new Actions(
      chat,
      message,
      button("Edit", () => edit(message)),
    );
    this.node = element("article", { className: "user" }, bubble, this.#actions.node);
  }

  /** @param {Conditions} conditions */
  show({ isBusy }) {
    this.#actions.show(isBusy);
  }
}

export class ReplyView {
  node;
  #chat;
  #reply;
  #actions;
  #thoughts = element("p");
  #thinking = element("details", { className: "thinking" }, element("summary", {}, "Thinking"), this.#thoughts);
  #text = new TextView();
  #wait = element("p", { className: "wait", role: "status" });
  #figures = element("footer", { className: "figures" });
  #caveats = element("footer");
  #end = element("p", { className: "end" });
  #goOn = button("", () => goOn(this.#chat, this.#reply), { className: "go-on" });

  /**
   * @param {Chat} chat
   * @param {Message} reply
   */
  constructor(chat, reply) {
    this.#chat = chat;
    this.#reply = reply;
    this.#actions = new Actions(
      chat,
      reply,
      button("Retry", () => this.#retry()),
    );
    const notes = [this.#wait, this.#figures, this.#caveats, this.#end, this.#goOn];
    this.node = element(
      "article",
      { className: "assistant" },
      this.#thinking,
      this.#text.node,
      ...notes,
      this.#actions.node,
    );
  }

  /** @param {Conditions} conditions */
  show({ showsDrafts, isBusy }) {
    const chat = this.#chat;
    const reply = this.#reply;
    const isRunning = reply.state === "running";
    formatIfStale(chat, reply);
    this.node.ariaBusy = String(isRunning);
    this.#thinking.hidden = !reply.thinking;
    showIfAny(this.#thoughts, reply.thinking ?? "");
    this.#text.show(reply, showsDrafts);
    showIfAny(this.#wait, isRunning ? describeWait(reply, chat.following.get(reply.id)?.wait ?? {}) : "");
    this.#figures.replaceChildren(...(showsDrafts && reply.figures ? describeDrafts(reply, reply.figures) : []));
    showIfAny(this.#caveats, describeCaveats(reply));

    const end = describeEnd(chat, reply);
    showIfAny(this.#end, end?.text ?? "");
    // Later messages were written in answer to the text as it is.
    const isLast = ![...chat.messages.values()].some(({ parent }) => parent === reply.id);
    showIfAny(this.#goOn, (isLast && end?.goOn) || "");
    this.#actions.node.hidden = isRunning;
    this.#actions.show(isBusy);
  }

  #retry() {
    const question = /** @type {Message} */ (this.#chat.messages.get(this.#reply.parent));
    const again = { ...composeReply(this.#chat, question), firstTurn: this.#reply.firstTurn };
    this.#chat.update({ updated: Date.now() }, [again]);
  }
}
