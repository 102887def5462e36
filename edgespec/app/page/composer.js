// The message box of the open chat: typing, attaching, editing an earlier message, sending and stopping.

import { MAX_FILES, readAttachment, viewOf } from "./attachments.js";
import { openingOf, textOf } from "./chat.js";
import { button, element, find, showProblem } from "./dom.js";
import { cancelPrefill, schedulePrefill } from "./prefill.js";
import { contentOf, firstTurnOf, turnsOf } from "./prompt.js";
import { composeReply } from "./reply.js";
import { holdUnsent, loadUnsent, storeUnsent } from "./unsent.js";

/**
 * @import { Chat } from "./chat.js"
 * @import { Attachment, Message } from "./store.js"
 */

// The Send button becomes the Stop button. For this long it takes no second tap.
const DOUBLE_TAP_MS = 500;

const form = find("composer", HTMLFormElement);
const box = find("text", HTMLTextAreaElement);
const sendButton = find("send", HTMLButtonElement);
const picker = find("picker", HTMLInputElement);
const camera = find("camera", HTMLInputElement);

find("attach", HTMLButtonElement).onclick = () => picker.click();
find("take-photo", HTMLButtonElement).onclick = () => camera.click();

export class Composer {
  /** Is called when a message has been sent. */
  onSent = () => {};
  #chat;
  #unsent;
  /** @type {Attachment[] | null} */
  #shownFiles = null;
  /** Whether the box holds anything that was typed in this tab. Until it does, it shows what other tabs have. */
  #hasOwnText = false;
  /** A photo takes a moment to be read, and a message that is sent meanwhile waits for it. */
  #attaching = Promise.resolve();

  /**
   * @param {Chat} chat
   * @param {AbortSignal} closed
   */
  constructor(chat, closed) {
    this.#chat = chat;
    this.#unsent = loadUnsent(chat.record.id);
    const until = { signal: closed };
    chat.addEventListener("change", () => this.#show(), until);
    form.addEventListener("submit", (event) => this.#onSubmit(event), until);
    box.addEventListener("input", () => this.#onInput(), until);
    box.addEventListener("keydown", (event) => this.#onKey(event), until);
    for (const input of [picker, camera]) {
      input.addEventListener("change", () => this.#onFilesChosen(input), until);
    }
    box.addEventListener("paste", (event) => this.#onPaste(event), until);
    find("cancel-edit", HTMLButtonElement).addEventListener("click", () => this.#cancelEdit(), until);
    window.addEventListener("storage", () => this.#takeOtherTabsText(), until);
    closed.addEventListener("abort", cancelPrefill);
    this.#showText();
    this.#show();
  }

  /** @param {Message} message */
  edit(message) {
    if (this.#unsent.edit?.id !== message.id && this.#mayDropEdit()) {
      const draftFiles = this.#chat.record.files?.length ?? 0;
      this.#setEdit({ id: message.id, text: textOf(message), removed: [], draftFiles });
    }
    box.focus();
  }

  #cancelEdit() {
    if (this.#mayDropEdit()) this.#setEdit(null);
  }

  #mayDropEdit() {
    const wouldLoseText = this.#edited && this.#unsent.edit?.text !== textOf(this.#edited);
    return !wouldLoseText || confirm("Drop the edit that you have begun?");
  }

  get #runningReply() {
    return this.#chat.following.get(this.#chat.branch.at(-1)?.id ?? "");
  }

  get #edited() {
    return this.#chat.messages.get(this.#unsent.edit?.id ?? "");
  }

  /** The message as it would be sent now. An edit is another version of the earlier message. */
  get #message() {
    const keptFiles = (this.#edited?.files ?? []).filter((_, index) => !this.#unsent.edit?.removed.includes(index));
    return {
      parent: this.#edited?.parent ?? this.#chat.branch.at(-1)?.id ?? "",
      text: box.value.trim(),
      files: [...keptFiles, ...(this.#chat.record.files ?? []).slice(this.#unsent.edit?.draftFiles)],
    };
  }

  #takeOtherTabsText() {
    this.#hasOwnText &&= holdUnsent(this.#chat.record.id, this.#unsent);
    if (this.#hasOwnText) return;
    this.#unsent = loadUnsent(this.#chat.record.id);
    this.#showText();
    this.#show();
  }

  #showText() {
    box.value = (this.#unsent.edit ?? this.#unsent).text;
    find("editing", HTMLParagraphElement).hidden = !this.#unsent.edit;
  }

  #show() {
    const label = this.#runningReply ? "Stop" : "Send";
    if (sendButton.textContent !== label) sendButton.textContent = label;
    this.#showFiles(this.#message.files);
    schedulePrefill(() => this.#messagesToPrefill());
  }

  /** @param {Attachment[]} files */
  #showFiles(files) {
    const shown = this.#shownFiles;
    if (shown?.length === files.length && files.every((file, index) => file === shown[index])) return;
    this.#shownFiles = files;
    const items = files.map((file) => {
      const remove = button("×", () => this.#removeFile(file), { ariaLabel: `Remove ${file.name}` });
      return element("li", {}, "url" in file ? viewOf(file) : element("span", {}, file.name), remove);
    });
    find("files", HTMLUListElement).replaceChildren(...items);
  }

  /** @param {Attachment} file */
  #removeFile(file) {
    const index = this.#edited?.files?.indexOf(file) ?? -1;
    if (index < 0) {
      this.#chat.update({ files: this.#chat.record.files?.filter((other) => other !== file) });
    } else {
      this.#unsent.edit?.removed.push(index);
      this.#keepUnsent();
    }
  }

  #messagesToPrefill() {
    const { parent, text, files } = this.#message;
    if (this.#runningReply || !(parent || text || files.length)) return null;
    const history = this.#chat.leadingTo(parent);
    return [...turnsOf(this.#chat, history, firstTurnOf(history)), { role: "user", content: contentOf(text, files) }];
  }

  /** @param {import("./unsent.js").Unsent["edit"]} edit */
  #setEdit(edit) {
    this.#unsent.edit = edit;
    this.#showText();
    this.#keepUnsent();
  }

  #onInput() {
    (this.#unsent.edit ?? this.#unsent).text = box.value;
    this.#keepUnsent();
    // This lists a new chat, so that its text can be found again.
    const opening = openingOf(box.value);
    if (!this.#chat.messages.size && opening !== this.#chat.record.opening) this.#chat.update({ opening });
  }

  #keepUnsent() {
    this.#hasOwnText = Boolean(this.#unsent.text || this.#unsent.edit);
    try {
      storeUnsent(this.#chat.record.id, this.#unsent);
    } catch {
      showProblem("This text is too long to be kept until it is sent. Do not reload the page before then.");
    }
    this.#show();
  }

  /** @param {HTMLInputElement} input */
  #onFilesChosen(input) {
    const chosen = [...(input.files ?? [])];
    input.value = "";
    this.#attaching = this.#attaching.then(() => this.#attach(chosen));
  }

  /**
   * A word processor puts a picture of the copied text on the clipboard too.
   * @param {ClipboardEvent} event
   */
  #onPaste({ clipboardData }) {
    const files = clipboardData?.types.includes("text/plain") ? [] : [...(clipboardData?.files ?? [])];
    if (files.length) this.#attaching = this.#attaching.then(() => this.#attach(files));
  }

  /** @param {File[]} chosen */
  async #attach(chosen) {
    const problems = [];
    for (const file of chosen) {
      try {
        const attachment = await readAttachment(file);
        if (this.#message.files.length >= MAX_FILES)
          throw new Error(`${file.name} is over the limit of ${MAX_FILES} files.`);
        this.#chat.update({ files: [...(this.#chat.record.files ?? []), attachment] });
      } catch (error) {
        problems.push(/** @type {Error} */ (error).message);
      }
    }
    showProblem(problems.join(" "));
  }

  /**
   * Enter sends the message, except on a touch screen, whose keyboard needs it for new lines.
   * @param {KeyboardEvent} event
   */
  #onKey(event) {
    const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (!isPlainEnter || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    if (!this.#runningReply) this.#send();
  }

  /** @param {Event} event */
  #onSubmit(event) {
    event.preventDefault();
    sendButton.disabled = true;
    setTimeout(() => {
      sendButton.disabled = false;
    }, DOUBLE_TAP_MS);
    if (this.#runningReply) this.#runningReply.stop();
    else this.#send();
  }

  async #send() {
    await this.#attaching;
    const chat = this.#chat;
    const { parent, text, files } = this.#message;
    if (!(text || files.length)) return;
    cancelPrefill();
    showProblem("");
    const draftFiles = (chat.record.files ?? []).slice(0, this.#unsent.edit?.draftFiles ?? 0);
    this.#unsent = { text: this.#unsent.edit ? this.#unsent.text : "", edit: null };
    this.#showText();

    chat.reveal(parent);
    const question = chat.compose(parent, { role: "user", pieces: [[text, false]], files });
    const opening = parent ? {} : { opening: openingOf(text || files[0].name) };
    const saving = chat.update({ updated: Date.now(), files: draftFiles, ...opening }, [
      question,
      composeReply(chat, question),
    ]);
    this.onSent();
    // This asks the browser not to evict the chats when it is short of space.
    navigator.storage?.persist?.();
    // The stored copy of the typed text goes only once the message is safe.
    if (await saving) this.#keepUnsent();
  }
}
