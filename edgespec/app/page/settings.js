// The settings dialog: the open chat's system prompt and temperature, and whether the server reads along.

import { find } from "./dom.js";
import { DEFAULT_TEMPERATURE, prefer, preferences } from "./preferences.js";
import { cancelPrefill } from "./prefill.js";

/** @import { Chat } from "./chat.js" */

const system = find("system", HTMLTextAreaElement);
const temperature = find("temperature", HTMLInputElement);
const prefills = find("prefills", HTMLInputElement);

/** @param {Chat} chat */
export function showSettings(chat) {
  system.value = chat.record.system ?? "";
  temperature.valueAsNumber = chat.record.temperature ?? DEFAULT_TEMPERATURE;
  showTemperature();
  showPrefilling();

  // A new chat starts with the settings that were made last.
  const keep = (/** @type {{system: string} | {temperature: number}} */ changes) => {
    chat.update(changes);
    prefer(changes);
  };
  system.oninput = () => keep({ system: system.value });
  temperature.oninput = () => {
    showTemperature();
    keep({ temperature: temperature.valueAsNumber });
  };
  find("settings", HTMLDialogElement).showModal();
}

function showTemperature() {
  find("temperature-value", HTMLSpanElement).textContent = temperature.valueAsNumber.toFixed(1);
}

function showPrefilling() {
  prefills.checked = preferences().prefills;
  find("reading-along", HTMLParagraphElement).hidden = !prefills.checked;
}

prefills.onchange = () => {
  prefer({ prefills: prefills.checked });
  cancelPrefill();
  showPrefilling();
};
window.addEventListener("storage", showPrefilling);
showPrefilling();
