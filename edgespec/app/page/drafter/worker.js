// The worker that runs the draft model. It drafts for one reply at a time, and control.js tells it everything.

import { Calibration } from "./calibration.js";
import { Effort } from "./effort.js";
import { DraftModel } from "./model.js";
import { Proposer } from "./proposer.js";
import { fillWithWeights } from "./weights.js";

/**
 * @import { Commit, Opened } from "./proposer.js"
 * @import { Hint, Plan } from "./tree.js"
 * @import { Description } from "./weights.js"
 *
 * @typedef {{type: "load", model: Description, authorization: string}
 *   | {type: "open", id: string, opened: Opened}
 *   | {type: "plan", plan: Plan}
 *   | {type: "commit", commit: Commit, arrivedAtMs: number, rttS: number}
 *   | {type: "close"}} Order
 *
 * @typedef {{type: "progress", share: number}
 *   | {type: "ready"}
 *   | {type: "failed", cause: string}
 *   | {type: "drafted", id: string, hints: Hint[], pass_s: number, acceptance: number}} News
 */

const calibration = new Calibration();
const effort = new Effort();
/** @type {DraftModel | null} */
let model = null;
/** @type {{id: string, proposer: Proposer} | null} */
let reply = null;

// Each pass is a task of its own, so that commits are read between passes. A timer would wait 4 ms.
const nextPass = new MessageChannel();
let isPassScheduled = false;

function now() {
  return (performance.timeOrigin + performance.now()) / 1000;
}

/** @param {News} news */
function tell(news) {
  postMessage(news);
}

/** @param {{model: Description, authorization: string}} order */
async function load({ model: description, authorization }) {
  const code = await (await fetch(new URL("forward.wasm", import.meta.url))).arrayBuffer();
  model = await DraftModel.load(code, description.bytes, (memory) =>
    fillWithWeights(memory, description, authorization, (share) => tell({ type: "progress", share })),
  );
  warmUp(model);
  tell({ type: "ready" });
}

/**
 * A browser compiles WebAssembly well only once it has run for a while. The first reply would find the model too slow.
 * @param {DraftModel} loaded
 */
function warmUp(loaded) {
  for (const width of [1, 2, 3, 1, 2, 3]) loaded.score([1], [[1], [2], [3]].slice(0, width), Number.POSITIVE_INFINITY);
}

function sendHints() {
  const hints = reply?.proposer.takeHints(now());
  if (!(reply && hints?.length)) return;
  tell({ type: "drafted", id: reply.id, hints, pass_s: effort.passS, acceptance: calibration.acceptance });
}

function schedulePass() {
  if (!isPassScheduled) nextPass.port2.postMessage(null);
  isPassScheduled = true;
}

nextPass.port1.onmessage = () => {
  isPassScheduled = false;
  if (!(model && reply?.proposer.runPass(model, now))) return;
  sendHints();
  schedulePass();
};

self.onmessage = (/** @type {MessageEvent<Order>} */ { data: order }) => {
  if (order.type === "load") {
    load(order).catch((error) => tell({ type: "failed", cause: error.message }));
  } else if (order.type === "open") {
    reply = { id: order.id, proposer: new Proposer(order.opened, calibration, effort) };
  } else if (order.type === "close") {
    reply = null;
  } else if (order.type === "plan") {
    reply?.proposer.adopt(order.plan);
  } else if (reply) {
    reply.proposer.rttS = order.rttS;
    reply.proposer.advance(order.commit, order.arrivedAtMs / 1000);
    sendHints();
  }
  schedulePass();
};
