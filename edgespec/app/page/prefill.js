// Sends the server what the user has typed so far, so that the model has read it by the time that it is sent.

import { Refusal, requestJson } from "./api.js";
import { needsUploads, uploadAgain, withUploads } from "./photos.js";
import { preferences } from "./preferences.js";

/** @import { Turn } from "./photos.js" */

// Each prefill holds the whole chat, and replaces the one before it on the server. Between two lie this long, and a
// millisecond for so many characters.
const PERIOD_MS = 700;
const CHARACTERS_PER_MS = 50;
// One waits on the server while the next is uploaded.
const MAX_IN_FLIGHT = 2;
// A prefill that was not completed is sent again, so many times at most.
const RETRY_MS = 3000;
const MAX_RETRIES = 3;

/** @type {(() => Turn[] | null) | null} */
let makeMessages = null;
let isScheduled = false;
let inFlight = 0;
// A prefill must not overtake the upload of a photo that it names.
let isUploading = false;
let last = { json: "", tries: 0, isDue: false };
let tooLongFrom = Number.POSITIVE_INFINITY;
let requests = new AbortController();

/** @param {() => Turn[] | null} make Returns the chat as it would be sent then, or null if it cannot be. */
export function schedulePrefill(make) {
  makeMessages = make;
  schedule();
}

export function cancelPrefill() {
  makeMessages = null;
  last = { json: "", tries: 0, isDue: false };
  tooLongFrom = Number.POSITIVE_INFINITY;
  requests.abort();
  requests = new AbortController();
}

function schedule(delayMs = PERIOD_MS + last.json.length / CHARACTERS_PER_MS) {
  if (!isScheduled) setTimeout(prefill, delayMs);
  isScheduled = true;
}

async function prefill() {
  isScheduled = false;
  const messages = preferences().prefills ? makeMessages?.() : null;
  if (!messages || inFlight === MAX_IN_FLIGHT || isUploading) return;
  const json = JSON.stringify(messages);
  if (json !== last.json) last = { json, tries: 0, isDue: true };
  if (!last.isDue || json.length >= tooLongFrom) return;

  const sent = last;
  sent.isDue = false;
  inFlight++;
  const uploads = needsUploads(messages);
  isUploading = uploads;
  let isComplete = false;
  try {
    const body = { messages: withUploads(messages), prefill_only: true };
    const answer = await requestJson("v1/chat/completions", body, requests.signal);
    isComplete = answer.choices[0].finish_reason === "length";
  } catch (error) {
    // The real request will say what is wrong.
    if (error instanceof Refusal && error.code === "context_length_exceeded") tooLongFrom = json.length;
    if (error instanceof Refusal && error.code === "image_not_found") uploadAgain(messages);
  }
  if (uploads) isUploading = false;
  inFlight--;
  sent.isDue = !isComplete && sent.tries++ < MAX_RETRIES;
  schedule(last.isDue ? RETRY_MS : undefined);
}
