// The settings that hold for this browser, and not for one chat. They are read anew each time, since tabs share them.

/** @import { Description } from "./drafter/weights.js" */

export const DEFAULT_TEMPERATURE = 0.7;

const KEY = "edgespec.preferences";
const DEFAULTS = {
  // A new chat starts with these two.
  system: "",
  temperature: DEFAULT_TEMPERATURE,
  prefills: true,
  showsDrafts: false,
  wasOfferedDrafting: false,
  /** @type {Description | null} The draft model that the user has agreed to download */
  draftModel: null,
};

/** @returns {typeof DEFAULTS} */
export function preferences() {
  return { ...DEFAULTS, ...JSON.parse(localStorage.getItem(KEY) ?? "{}") };
}

/** @param {Partial<typeof DEFAULTS>} changes */
export function prefer(changes) {
  localStorage.setItem(KEY, JSON.stringify({ ...preferences(), ...changes }));
}
