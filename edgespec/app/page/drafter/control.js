// Starts and stops the worker that drafts, and connects it to the reply that is streaming.
//
// Nothing waits for the worker. If it is loading, resting or dead, the reply is the same and only comes later.

import { authorization } from "../token.js";
import { Uplink } from "./uplink.js";

/**
 * @import { Commit, Opened } from "./proposer.js"
 * @import { Plan } from "./tree.js"
 * @import { Description } from "./weights.js"
 * @import { News, Order } from "./worker.js"
 * @typedef {{id: string, opened: Opened, plan: Plan | null, uplink: Uplink, isInWorker: boolean}} DraftedReply
 */

/** It fires "change" whenever `status` does. */
class PageDrafter extends EventTarget {
  /** @type {{state: "off" | "loading" | "ready" | "failed", share?: number, cause?: string}} */
  status = { state: "off" };
  /** @type {Worker | null} */
  #worker = null;
  /** @type {DraftedReply | null} */
  #reply = null;

  constructor() {
    super();
    document.addEventListener("visibilitychange", () => this.#syncReply());
  }

  /** @param {Description} model */
  async start(model) {
    this.stop();
    this.#setStatus({ state: "loading" });
    const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
    this.#worker = worker;
    worker.onmessage = ({ data }) => this.#hear(data);
    worker.onerror = (event) => {
      event.preventDefault();
      this.#hear({ type: "failed", cause: event.message || "its code did not load" });
    };
    worker.postMessage({ type: "load", model, authorization: await authorization() });
  }

  stop() {
    this.#worker?.terminate();
    this.#worker = null;
    this.#setStatus({ state: "off" });
  }

  /**
   * Drafts for this reply from now on, in place of any other.
   * @param {string} id
   * @param {Opened} opened
   */
  open(id, opened) {
    if (this.#reply?.id !== id && this.#reply?.isInWorker) this.#reply.uplink.reportModel(false);
    this.#reply = { id, opened, plan: null, uplink: new Uplink(id), isInWorker: false };
    this.#syncReply();
  }

  /**
   * @param {string} id
   * @param {Plan} plan
   */
  adopt(id, plan) {
    if (this.#reply?.id !== id) return;
    this.#reply.plan = plan;
    this.#order({ type: "plan", plan });
  }

  /**
   * Returns the link's figures, if the worker drafts for this reply.
   * @param {string} id
   * @param {Commit} commit
   */
  advance(id, { tokens, drafted_here, drafted_by_server, step_s }) {
    if (this.#reply?.id !== id) return {};
    const { opened, uplink, isInWorker } = this.#reply;
    opened.tokens.push(...tokens);
    if (!isInWorker) return {};
    const arrivedAtMs = performance.timeOrigin + performance.now();
    const commit = { tokens, drafted_here, drafted_by_server, step_s };
    this.#order({ type: "commit", commit, arrivedAtMs, rttS: uplink.rttS });
    uplink.send([]);
    return { rtt_s: uplink.rttS, uplink_bytes: uplink.bytes };
  }

  /** @param {string} id */
  close(id) {
    if (this.#reply?.id !== id) return;
    this.#order({ type: "close" });
    this.#reply = null;
  }

  /** The worker has the reply for as long as it is ready and the tab is visible. The server is told either way. */
  #syncReply() {
    const reply = this.#reply;
    const mayDraft = this.status.state === "ready" && !document.hidden;
    if (!reply || reply.isInWorker === mayDraft) return;
    this.#order({ type: "close" });
    reply.isInWorker = mayDraft;
    reply.uplink.reportModel(mayDraft);
    this.#order({ type: "open", id: reply.id, opened: reply.opened });
    if (reply.plan) this.#order({ type: "plan", plan: reply.plan });
  }

  /** @param {Order} order */
  #order(order) {
    if (this.#reply?.isInWorker) this.#worker?.postMessage(order);
  }

  /** @param {News} news */
  #hear(news) {
    if (news.type === "progress") {
      this.#setStatus({ state: "loading", share: news.share });
    } else if (news.type === "ready") {
      this.#setStatus({ state: "ready" });
    } else if (news.type === "failed") {
      this.stop();
      this.#setStatus({ state: "failed", cause: news.cause });
    } else if (news.id === this.#reply?.id) {
      const { uplink } = this.#reply;
      uplink.report = { ...uplink.report, pass_s: news.pass_s, acceptance: news.acceptance };
      uplink.send(news.hints);
    }
  }

  /** @param {PageDrafter["status"]} status */
  #setStatus(status) {
    this.status = status;
    this.#syncReply();
    this.dispatchEvent(new Event("change"));
  }
}

export const drafter = new PageDrafter();
