// Sends one reply's hints and reports in small POSTs, and measures the round trip on them.

import { requestJson } from "../api.js";

/** @import { Hint } from "./tree.js" */

// While this many POSTs are unanswered, hints wait and then travel together. That is all the congestion control.
const MAX_IN_FLIGHT = 2;
const MAX_HINTS = 128;
const REPORT_PERIOD_MS = 1000;

export class Uplink {
  bytes = 0;
  /** What the next report says, beside the round trip. */
  report = { has_model: true, pass_s: 0, acceptance: 0.9 };
  #path;
  /** @type {Hint[]} */
  #waiting = [];
  /** @type {number[]} */
  #recentRttsS = [];
  #inFlight = 0;
  #reportedAt = Number.NEGATIVE_INFINITY;

  /** @param {string} replyId */
  constructor(replyId) {
    this.#path = `page/replies/${replyId}/hints`;
  }

  /** The shortest of the last few round trips, so that one stall is soon forgotten. */
  get rttS() {
    return this.#recentRttsS.length ? Math.min(...this.#recentRttsS) : 0;
  }

  /** @param {boolean} hasModel */
  reportModel(hasModel) {
    this.report.has_model = hasModel;
    this.#reportedAt = Number.NEGATIVE_INFINITY;
    this.send([]);
  }

  /**
   * Sends the hints, and a report if one is due.
   * @param {Hint[]} hints
   */
  async send(hints) {
    this.#waiting = [...this.#waiting, ...hints].slice(-MAX_HINTS);
    const sentAt = performance.now();
    const isReportDue = sentAt > this.#reportedAt + REPORT_PERIOD_MS;
    if (this.#inFlight === MAX_IN_FLIGHT || !(this.#waiting.length || isReportDue)) return;
    if (isReportDue) this.#reportedAt = sentAt;
    const body = {
      hints: this.#waiting.map(([position, key, token, chance]) => [position, key, token, Number(chance.toFixed(3))]),
      report: isReportDue ? { ...this.report, rtt_s: this.rttS } : null,
    };
    this.#waiting = [];
    this.bytes += JSON.stringify(body).length;
    this.#inFlight++;
    try {
      await requestJson(this.#path, body);
      this.#recentRttsS = [...this.#recentRttsS.slice(-2), (performance.now() - sentAt) / 1000];
    } catch {
      // A hint that is lost needs no repair.
    }
    this.#inFlight--;
    this.send([]);
  }
}
