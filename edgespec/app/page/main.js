// The page's entry point. It opens a chat, and connects the views to it.
//
//   chat.js, store.js, migrate.js, unsent.js, preferences.js   what is kept in the browser
//   reply.js, prefill.js, formatting.js, prompt.js, api.js     what is asked of the server
//   thread.js, composer.js, history.js, settings.js            the views, of which thread.js uses message-view.js
//   attachments.js, photos.js                                  the files in a message
//   drafting-offer.js, drafter/                                the draft model that runs in the page

import { Refusal, requestJson } from "./api.js";
import { Chat, newId } from "./chat.js";
import { Composer } from "./composer.js";
import { find } from "./dom.js";
import { setUpDrafting } from "./drafting-offer.js";
import { showHistory } from "./history.js";
import { migrateChats } from "./migrate.js";
import { keepForOffline } from "./offline.js";
import { photoLimit } from "./photos.js";
import { prefer, preferences } from "./preferences.js";
import { follow } from "./reply.js";
import { showSettings } from "./settings.js";
import { askToSignIn, followLink, signIns } from "./sign-in.js";
import { Thread } from "./thread.js";

// A tab remembers its own chat. A new tab opens the one that was opened last.
const OPEN_CHAT_KEY = "chat";
const LAST_CHAT_KEY = "edgespec.last-chat";

const RETRY_MS = 5000;

let nextMeeting = 0;
let shown = new AbortController();

/** @param {string} id */
async function openChat(id) {
  shown.abort();
  shown = new AbortController();
  const closed = shown.signal;
  const chat = await Chat.open(id);
  if (closed.aborted) return;

  function followRunningReplies() {
    for (const message of chat.messages.values()) follow(chat, message);
  }

  followRunningReplies();
  chat.addEventListener("change", followRunningReplies, { signal: closed });
  chat.addEventListener("delete", () => openChat(newId()), { signal: closed });
  const composer = new Composer(chat, closed);
  const thread = new Thread(chat, (message) => composer.edit(message), closed);
  composer.onSent = () => thread.scrollToEnd();
  for (const opener of ["open-settings", "change-reading-along"]) {
    find(opener, HTMLButtonElement).onclick = () => showSettings(chat);
  }
  find("controls", HTMLFieldSetElement).disabled = false;
  for (const control of document.querySelectorAll("header button")) control.removeAttribute("disabled");
  try {
    sessionStorage.setItem(OPEN_CHAT_KEY, id);
    localStorage.setItem(LAST_CHAT_KEY, id);
  } catch {
    // With the storage full, a reload opens another chat.
  }
}

async function meetServer() {
  clearTimeout(nextMeeting);
  try {
    const info = await requestJson("page/info");
    find("model", HTMLElement).textContent = info.model.split("/").at(-1);
    find("full-model", HTMLElement).textContent = info.model;
    photoLimit.pixels = info.image_pixels;
    find("take-photo", HTMLButtonElement).hidden = !(info.image_pixels && matchMedia("(pointer: coarse)").matches);
    await setUpDrafting(info.has_draft_model, info.server_drafts);
  } catch (error) {
    // Saved chats can be read with no server.
    if (error instanceof Refusal && error.status === 401) askToSignIn();
    else nextMeeting = setTimeout(meetServer, RETRY_MS);
  }
}

/** @param {string} id */
function switchTo(id) {
  // What is typed before the chat has loaded would go to the one before.
  find("controls", HTMLFieldSetElement).disabled = true;
  openChat(id);
}

const draftsSwitch = find("details", HTMLInputElement);
draftsSwitch.checked = preferences().showsDrafts;
draftsSwitch.onchange = () => prefer({ showsDrafts: draftsSwitch.checked });
signIns.addEventListener("change", meetServer);
window.addEventListener("online", meetServer);

if (location.hash) followLink();
else meetServer();
await migrateChats();
find("new", HTMLButtonElement).onclick = () => switchTo(newId());
find("open-history", HTMLButtonElement).onclick = () => showHistory(switchTo);
await openChat(sessionStorage.getItem(OPEN_CHAT_KEY) ?? localStorage.getItem(LAST_CHAT_KEY) ?? newId());
keepForOffline();
