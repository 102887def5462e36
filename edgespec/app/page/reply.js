// Reads a reply from the server into its message, over as many connections as it takes.
//
// The server keeps a log of the reply's events (app/chat_page/kept_reply.py), and the message records how many of them
// it holds. So after a locked screen, a reload or a change of network, the page asks for the rest. If the server has
// lost the reply, the page asks it to continue the text so far.

import { Refusal, requestJson, streamEvents } from "./api.js";
import { textOf } from "./chat.js";
import { sleep } from "./dom.js";
import { drafter } from "./drafter/control.js";
import { uploadAgain, withUploads } from "./photos.js";
import { DEFAULT_TEMPERATURE, preferences } from "./preferences.js";
import { firstTurnOf, shortening, turnsOf } from "./prompt.js";
import { askToSignIn, signIns } from "./sign-in.js";

/**
 * @import { Chat } from "./chat.js"
 * @import { Commit } from "./drafter/proposer.js"
 * @import { Figures, Message, Piece, ReplyState } from "./store.js"
 * @typedef {{queue_place?: number, prefilled?: number, reconnecting?: boolean, retry_after_s?: number}} Wait
 * @typedef {Commit & {pieces: Piece[], thinking: string, model: string, alone: boolean, figures: Figures}} TextEvent
 */

const RETRY_MS = 1000;
const BUSY_RETRY_S = 3;
// After this long in view with no server, the reply is marked as interrupted.
const GIVE_UP_MS = 30_000;
const SAVE_PERIOD_MS = 500;

/**
 * Returns a reply to the message `parent`, which starts once it is in a chat that is shown.
 * @param {Chat} chat
 * @param {Message} parent
 */
export function composeReply(chat, parent) {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  const firstTurn = firstTurnOf(chat.leadingTo(parent.parent));
  return chat.compose(parent.id, { role: "assistant", pieces: [], state: "running", seed, firstTurn });
}

/**
 * Makes sure that this tab reads a reply that is running, whichever tab started it and however long ago.
 * @param {Chat} chat
 * @param {Message} reply
 */
export function follow(chat, reply) {
  if (reply.state !== "running" || chat.following.has(reply.id)) return;
  const following = new Following(chat, reply);
  chat.following.set(reply.id, following);
  following.run();
}

/**
 * Lets a reply that has ended early go on from its text so far.
 * @param {Chat} chat
 * @param {Message} reply
 */
export function goOn(chat, reply) {
  if (reply.state === "context") Object.assign(reply, shortening(chat, reply));
  // The server may still have a reply that was only interrupted.
  if (reply.state !== "interrupted") renewRequest(reply);
  reply.state = "running";
  chat.save(reply);
  follow(chat, reply);
}

/**
 * Two tabs that continue the same text choose the same id, and so read the same reply.
 * @param {Message} reply
 */
function renewRequest(reply) {
  const attempt = (reply.request?.attempt ?? 0) + 1;
  reply.request = { attempt, id: `${reply.id}-${attempt}-${textOf(reply).length}`, run: "", seen: 0 };
  return reply.request;
}

/**
 * A reply that the server is not told to stop would run on, and count against the user's open replies.
 * @param {string | undefined} requestId
 */
async function stopOnServer(requestId) {
  const giveUpAt = Date.now() + GIVE_UP_MS;
  while (Date.now() < giveUpAt) {
    try {
      await requestJson(`page/replies/${requestId}/stop`, {});
      return;
    } catch (error) {
      if (error instanceof Refusal && error.status < 500) return;
    }
    await sleep(RETRY_MS);
  }
}

function untilVisible() {
  return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

export class Following {
  /** @type {Wait} */
  wait = {};
  #chat;
  #reply;
  #connection = new AbortController();
  #hasEnded = false;
  /** @type {number | null} */
  #brokenSince = null;
  #savedAt = 0;
  /** The wait that a busy server has asked for. */
  #retryAfterS = 0;

  /**
   * @param {Chat} chat
   * @param {Message} reply
   */
  constructor(chat, reply) {
    this.#chat = chat;
    this.#reply = reply;
  }

  async run() {
    const listening = new AbortController();
    document.addEventListener("visibilitychange", () => this.#onVisibilityChange(), { signal: listening.signal });
    // A connection from before a change of network would only fall silent.
    window.addEventListener("online", () => this.#connection.abort(), { signal: listening.signal });
    while (!this.#hasEnded) {
      const cause = await this.#readOnce();
      if (this.#hasEnded) break;
      await this.#recover(cause);
    }
    listening.abort();
  }

  stop() {
    stopOnServer(this.#reply.request?.id);
    this.#end("stopped");
    this.#connection.abort();
  }

  /** @param {string} cause */
  async #recover(cause) {
    this.#chat.saveQuietly(this.#reply);
    this.#setWait({ reconnecting: true, retry_after_s: this.#retryAfterS });
    const isOverdue = Date.now() > (this.#brokenSince ?? 0) + GIVE_UP_MS;
    if (isOverdue && document.hidden) await untilVisible();
    else if (!isOverdue) await sleep(1000 * this.#retryAfterS || RETRY_MS);
    // While this tab was frozen, another may have read further, or to the end.
    await this.#chat.catchUp(this.#reply);
    if (this.#hasEnded) return;
    if (this.#reply.state !== "running") this.#end(this.#reply.state ?? "stop", this.#reply.error);
    else if (isOverdue && !document.hidden && Date.now() > (this.#brokenSince ?? 0) + GIVE_UP_MS)
      this.#end("interrupted", cause);
  }

  /** Reads one connection to its end. Returns why the reply is not complete. */
  async #readOnce() {
    const reply = this.#reply;
    const request = reply.request ?? renewRequest(reply);
    this.#connection = new AbortController();
    this.#retryAfterS = 0;
    let cause = "the server does not answer";
    try {
      for await (const event of streamEvents(`page/replies/${request.id}`, this.#body(request), this.#connection)) {
        if (this.#hasEnded) break;
        if (event.type === "end" && event.message) cause = event.message;
        this.#take(event, request);
      }
    } catch (error) {
      if (error instanceof Refusal && !this.#hasEnded) {
        cause = error.message;
        this.#takeRefusal(error);
      }
    }
    drafter.close(request.id);
    return cause;
  }

  /** @param {NonNullable<Message["request"]>} request */
  #body({ run, seen }) {
    const reply = this.#reply;
    const drafts = Boolean(preferences().draftModel);
    if (run) return { run, seen, drafts };
    const messages = withUploads(this.#turns());
    const begun = textOf(reply).slice(reply.skipped ?? 0);
    if (begun) messages.push({ role: "assistant", content: begun });
    return { messages, continues: Boolean(begun), drafts, ...this.#sampling() };
  }

  #turns() {
    return turnsOf(this.#chat, this.#chat.leadingTo(this.#reply.parent), this.#reply.firstTurn ?? 0);
  }

  #sampling() {
    return { seed: this.#reply.seed ?? 0, temperature: this.#chat.record.temperature ?? DEFAULT_TEMPERATURE };
  }

  /**
   * @param {any} event
   * @param {NonNullable<Message["request"]>} request
   */
  #take(event, request) {
    if (event.type === "start") {
      request.run = event.run;
    } else if (event.type === "opened") {
      drafter.open(request.id, { ...event, ...this.#sampling() });
    } else if (event.type === "status") {
      if (event.plan) drafter.adopt(request.id, event.plan);
      if (event.plan || event.reconnecting) this.#setWait(event);
    } else if (event.type === "text") {
      this.#addText(event, request);
    } else if (event.reason === "lost") {
      this.#retryAfterS = event.retry_after_s ?? 0;
      if (event.lacks_images) uploadAgain(this.#turns());
      renewRequest(this.#reply);
    } else {
      this.#end(event.reason, event.message);
    }
  }

  /**
   * @param {TextEvent} event
   * @param {NonNullable<Message["request"]>} request
   */
  #addText(event, request) {
    const reply = this.#reply;
    const linkFigures = drafter.advance(request.id, event);
    // A reply that is started again before its answer has begun thinks the same thoughts again.
    if (!request.seen && !reply.pieces.length) reply.thinking = "";
    for (const [text, source] of event.pieces) {
      const last = reply.pieces.at(-1);
      if (last?.[1] === source) last[0] += text;
      else reply.pieces.push([text, source]);
    }
    reply.thinking = (reply.thinking ?? "") + event.thinking;
    reply.model = event.model;
    reply.alone ||= event.alone;
    reply.figures = { ...event.figures, ...linkFigures };
    request.seen++;
    reply.revision++;
    this.#setWait({});
    if (Date.now() > this.#savedAt + SAVE_PERIOD_MS) {
      this.#savedAt = Date.now();
      this.#chat.saveQuietly(reply);
    }
  }

  /** @param {Refusal} refusal */
  #takeRefusal({ status, code, message }) {
    if (status === 404 && this.#reply.request?.run) {
      renewRequest(this.#reply);
    } else if (status === 401) {
      this.#end("interrupted", "you are not signed in");
      signIns.addEventListener("change", () => this.#goOnIfInterrupted(), { once: true });
      askToSignIn();
    } else if (code === "context_length_exceeded") {
      this.#end("context");
    } else if (status === 429) {
      this.#retryAfterS = BUSY_RETRY_S;
    } else if (status < 500 && status !== 408) {
      this.#end("failed", message);
    }
  }

  #goOnIfInterrupted() {
    if (this.#reply.state === "interrupted") goOn(this.#chat, this.#reply);
  }

  #onVisibilityChange() {
    // A phone may close a page that is in the background, and does not let it reach the server meanwhile.
    if (document.hidden) this.#chat.saveQuietly(this.#reply);
    else if (this.#brokenSince) this.#brokenSince = Date.now();
  }

  /** @param {Wait} wait */
  #setWait(wait) {
    this.wait = wait;
    this.#brokenSince = wait.reconnecting ? (this.#brokenSince ?? Date.now()) : null;
    this.#chat.changed();
  }

  /**
   * @param {ReplyState} state
   * @param {string} [error]
   */
  #end(state, error) {
    this.#hasEnded = true;
    this.#chat.following.delete(this.#reply.id);
    Object.assign(this.#reply, { state, error });
    this.#chat.save(this.#reply);
  }
}
