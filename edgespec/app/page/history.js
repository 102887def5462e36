// The list of saved chats, in which they are opened, renamed, exported and deleted.

import { Chat } from "./chat.js";
import { button, element, find } from "./dom.js";
import { exportChat } from "./export.js";
import { loadChatRecords } from "./store.js";
import { deleteUnsent } from "./unsent.js";

/** @import { ChatRecord } from "./store.js" */

const dialog = find("history", HTMLDialogElement);

/** @param {ChatRecord} record */
function titleOf(record) {
  return record.title || record.opening || record.files?.[0]?.name || "";
}

/** @param {(id: string) => void} open */
export async function showHistory(open) {
  const all = [...(await loadChatRecords().catch(() => [])), ...Chat.records];
  const records = [...new Map(all.map((record) => [record.id, record])).values()].filter(titleOf);
  records.sort((first, second) => second.updated - first.updated);
  find("chats", HTMLUListElement).replaceChildren(...records.map((record) => makeRow(record, open)));
  if (!dialog.open) dialog.showModal();
}

/**
 * @param {ChatRecord} record
 * @param {(id: string) => void} open
 */
function makeRow(record, open) {
  const title = titleOf(record);

  function openIt() {
    dialog.close();
    open(record.id);
  }

  async function rename() {
    const name = prompt("The name of this chat", title);
    if (name === null) return;
    await (await Chat.open(record.id)).update({ title: name.trim() });
    showHistory(open);
  }

  async function remove() {
    if (!confirm("Delete this chat?")) return;
    await (await Chat.open(record.id)).delete();
    deleteUnsent(record.id);
    showHistory(open);
  }

  const actions = element(
    "div",
    { className: "actions" },
    element("time", {}, new Date(record.updated).toLocaleDateString()),
    button("Rename", rename),
    button("Export", async () => exportChat(await Chat.open(record.id), title)),
    button("Delete", remove),
  );
  return element("li", {}, button(title, openIt, { className: "open", dir: "auto" }), actions);
}
