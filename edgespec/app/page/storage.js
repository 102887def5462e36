// Keeps the chats in the browser's localStorage. Each has a key of its own, so two tabs do not overwrite each other's.
//
// A chat is { id, messages }. A message has a `role`, and its text as `pieces`. Each piece is [text, drafted], where
// `drafted` is true for accepted draft tokens. A reply may also have:
//
//   thinking   the text of the model's reasoning
//   figures    the statistics that came with its last chunk
//   cut        true if it ended because the model's context was full
//   alone      true if the draft model generated it with no server

const PREFIX = "edgespec.chat.1.";

export function textOf(message) {
  return message.pieces.map(([text]) => text).join("");
}

// An id starts with the time, so that ids sort by age.
export function newChat() {
  return { id: `${Date.now()}.${Math.random().toString(36).slice(2)}`, messages: [] };
}

// Returns null if the chat is missing, empty or damaged.
export function loadChat(id) {
  try {
    const chat = JSON.parse(localStorage.getItem(PREFIX + id));
    const texts = chat.messages.map(textOf); // This throws if a message is malformed.
    return texts.length ? chat : null;
  } catch {
    return null;
  }
}

// Returns every stored chat, newest first.
export function loadAllChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  const ids = keys.map((key) => key.slice(PREFIX.length));
  return ids.sort().reverse().map(loadChat).filter(Boolean);
}

// An empty or deleted chat is removed. This throws if the storage is full.
export function storeChat(chat) {
  if (chat.messages.length && !chat.deleted) {
    localStorage.setItem(PREFIX + chat.id, JSON.stringify(chat));
  } else {
    localStorage.removeItem(PREFIX + chat.id);
  }
}
