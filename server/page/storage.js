// Conversations in the browser's storage. Each has a key of its own, so two tabs do not collide.

const VERSION = 2; // Version 1 is the same without images.
const PREFIX = "tessera.chat.";

// `settings` holds the form's values by name. A message is {role, content}, with any `reasoning`, `footer`
// and `images`, which are data: URLs.
export function newChat(settings) {
  const id = `${Date.now().toString(36)}-${Math.random().toString(36).slice(2)}`;
  return { version: VERSION, id, updated: Date.now(), settings, messages: [] };
}

const isSound = ({ content, images = [] }) =>
  typeof content === "string" && images.every((image) => image.startsWith("data:"));

// One of a later version, or a damaged one, is left as it is.
function read(key) {
  try {
    const chat = JSON.parse(localStorage.getItem(key));
    const sound = chat.version <= VERSION && chat.messages.every(isSound);
    return sound && chat.messages.length ? [chat] : [];
  } catch {
    return [];
  }
}

// The latest comes first.
export function savedChats() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    return keys.flatMap(read).sort((a, b) => b.updated - a.updated);
  } catch {
    return []; // The browser forbids storage.
  }
}

// False if the storage is full or forbidden.
export function save(chat) {
  try {
    localStorage.setItem(PREFIX + chat.id, JSON.stringify(Object.assign(chat, { version: VERSION, updated: Date.now() })));
    return true;
  } catch {
    return false;
  }
}

export const forget = (chat) => localStorage.removeItem(PREFIX + chat.id);

export function download(chat) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(chat, null, 2)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `chat-${chat.id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
