// Offers to draft on this device, asks before the download, and shows how the draft model is doing.

import { Refusal, requestJson } from "./api.js";
import { find, showProblem } from "./dom.js";
import { drafter } from "./drafter/control.js";
import { prefer, preferences } from "./preferences.js";
import { deletePieces } from "./store.js";

/** @import { Description } from "./drafter/weights.js" */

// The server may have to fetch and convert the model first.
const PREPARING_MS = 600_000;

const offer = find("offer", HTMLParagraphElement);
const checkbox = find("drafts-here", HTMLInputElement);
const statusLine = find("drafter-status", HTMLElement);
const consent = find("consent", HTMLDialogElement);
const agreeButton = find("agree", HTMLButtonElement);

/** @returns {Promise<Description>} */
function describeModel() {
  return requestJson("page/draft-model", null, AbortSignal.timeout(PREPARING_MS));
}

/**
 * Starts the draft model if the user has agreed to this very one, and otherwise offers it once.
 * @param {boolean} serverHasOne
 * @param {boolean} serverRunsIt Little is then left to gain, so the switch is only among the settings.
 */
export async function setUpDrafting(serverHasOne, serverRunsIt) {
  find("drafting", HTMLElement).hidden = !(serverHasOne || preferences().draftModel);
  const agreed = preferences().draftModel;
  checkbox.checked = Boolean(agreed);
  if (serverHasOne && agreed && ["off", "failed"].includes(drafter.status.state)) {
    const model = await describeModel().catch(() => null);
    if (model?.id === agreed.id) drafter.start(model);
    else if (model) await switchOff({ wasOfferedDrafting: false });
  }
  offer.hidden = !serverHasOne || serverRunsIt || preferences().wasOfferedDrafting;
}

async function askConsent() {
  decline();
  const question = find("consent-question", HTMLParagraphElement);
  question.textContent = "Asking the server for its draft model…";
  checkbox.checked = false;
  agreeButton.disabled = true;
  consent.showModal();
  try {
    const model = await describeModel();
    const megabytes = Math.ceil(model.bytes / 1e6);
    question.textContent = `This downloads ${megabytes} MB from the server, once, and keeps it in this browser.`;
    agreeButton.disabled = false;
    agreeButton.onclick = () => switchOn(model);
  } catch (error) {
    question.textContent = `Not now: ${error instanceof Refusal ? error.message : "the server does not answer"}.`;
  }
}

/** @param {Description} model */
function switchOn(model) {
  prefer({ draftModel: model });
  checkbox.checked = true;
  drafter.start(model);
}

async function switchOff(changes = {}) {
  drafter.stop();
  prefer({ draftModel: null, ...changes });
  checkbox.checked = false;
  await deletePieces().catch(() => showProblem("The draft model could not be deleted. Clear this site's data."));
}

function decline() {
  prefer({ wasOfferedDrafting: true });
  offer.hidden = true;
}

function describeStatus() {
  const { state, share, cause } = drafter.status;
  if (state === "loading") return share ? `Downloading the draft model: ${Math.floor(100 * share)}%` : "Loading…";
  if (state === "failed") return `The draft model has stopped (${cause}). Replies are the same without it.`;
  return state === "ready" ? "The draft model is ready." : "";
}

drafter.addEventListener("change", () => {
  statusLine.textContent = describeStatus();
  const download = find("download", HTMLProgressElement);
  download.hidden = !drafter.status.share;
  download.value = drafter.status.share ?? 0;
});
checkbox.onchange = () => (checkbox.checked ? askConsent() : switchOff());
find("accept-offer", HTMLButtonElement).onclick = askConsent;
find("decline-offer", HTMLButtonElement).onclick = decline;
