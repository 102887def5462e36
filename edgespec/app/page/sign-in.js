// The sign-in form, and sign-in by a link. `signIns` fires "change" whenever the browser may have a new token.

import { find, showProblem } from "./dom.js";
import { takePastedToken, takeTokenFromLink } from "./token.js";

const dialog = find("sign-in", HTMLDialogElement);
const field = find("token", HTMLInputElement);
const refusal = find("token-problem", HTMLParagraphElement);

export const signIns = new EventTarget();

export function askToSignIn() {
  refusal.hidden = true;
  if (!dialog.open) dialog.showModal();
}

export async function followLink() {
  const isAccepted = await takeTokenFromLink();
  showProblem(isAccepted ? "" : "This link is no longer valid. Ask for a new one.");
  if (isAccepted) dialog.close();
  signIns.dispatchEvent(new Event("change"));
}

find("token-form", HTMLFormElement).onsubmit = async (event) => {
  event.preventDefault();
  const isAccepted = await takePastedToken(field.value);
  refusal.hidden = isAccepted;
  if (!isAccepted) return;
  field.value = "";
  showProblem("");
  dialog.close();
  signIns.dispatchEvent(new Event("change"));
};

// A link that is opened in a tab which already shows the page does not load it again.
window.addEventListener("hashchange", followLink);
