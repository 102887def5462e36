// Decides whether the draft model is worth its battery, as drafting/effort.py does.
//
// Passes spend a credit of working time, which is measured in the server's steps. Accepted hints earn it back, and so
// does time, slowly. With none left, the draft model rests.
//
// It also rests while the server's own draft model supplies a good part of the text. That model is the same, so little
// is left to gain, and that little is less than what the hints' HTTP requests cost the server.

const MAX_CREDIT = 64;
const CREDIT_PER_TOKEN = 8;
const CREDIT_TO_WAKE = 6;
const PROBE_SHARE = 0.04;
// The tokens a step that the server's draft model must supply for that, and the weight of the latest step in their mean.
const REDUNDANT_FROM = 0.2;
const SERVER_SMOOTHING = 0.1;

export class Effort {
  /** The time of one pass over a few rows, or 0. It falls at once and rises slowly, since a hiccup only adds time. */
  passS = 0;
  isResting = false;
  #credit = MAX_CREDIT;
  #earnedAt = Number.POSITIVE_INFINITY;
  #serversTokensPerStep = 0;

  get isRedundant() {
    return this.#serversTokensPerStep >= REDUNDANT_FROM;
  }

  /** @param {number} accepted The tokens of one commit that came from the server's draft model */
  noteServersModel(accepted) {
    this.#serversTokensPerStep += SERVER_SMOOTHING * (accepted - this.#serversTokensPerStep);
  }

  /**
   * @param {number} busyS
   * @param {number} stepS
   * @param {{isTimed: boolean, isCharged: boolean}} kind
   */
  spend(busyS, stepS, { isTimed, isCharged }) {
    if (isTimed) this.passS = this.passS ? Math.min(busyS, 0.8 * this.passS + 0.2 * busyS) : busyS;
    // The server gains a token each step by itself, so a draft model that is slower never gets ahead of it.
    const isTooSlow = this.passS > stepS;
    if (isTooSlow) this.#credit = Math.min(this.#credit, 0);
    if (isTooSlow || isCharged) this.#credit -= busyS / stepS;
    this.isResting = this.#credit <= 0;
  }

  /**
   * @param {number} accepted
   * @param {number} stepS
   * @param {number} now
   */
  earn(accepted, stepS, now) {
    const stepsWaited = Math.max(0, now - this.#earnedAt) / stepS;
    this.#credit = Math.min(MAX_CREDIT, this.#credit + CREDIT_PER_TOKEN * accepted + PROBE_SHARE * stepsWaited);
    this.#earnedAt = now;
    if (this.#credit >= CREDIT_TO_WAKE) this.isResting = false;
  }
}
