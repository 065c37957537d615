// What the browser keeps. Each conversation is its own item, so that tabs do not overwrite each
// other's. An item is JSON with a `version`; one of another version is left alone and not shown.
//
//   moe-gateway.conversation.ID  {id, updated, messages: [{role, content, reasoning, ending, error, timings}]}
//   moe-gateway.settings         {system, temperature, ...}, as the form's strings
//   moe-gateway.theme            {name}
//   moe-gateway.key              {key}, in sessionStorage unless it is to be remembered

const VERSION = 1;
const PREFIX = "moe-gateway.";
const CONVERSATION = "conversation.";

// Browsers throw when storage is full or forbidden, even on naming it.
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

export function load(name, area = "localStorage") {
  const item = attempt(() => JSON.parse(window[area].getItem(PREFIX + name)));
  return item?.version === VERSION ? item : undefined;
}

export function save(name, item, area = "localStorage") {
  const text = JSON.stringify({ ...item, version: VERSION });
  return attempt(() => (window[area].setItem(PREFIX + name, text), true)) ?? false;
}

export function remove(name, area = "localStorage") {
  attempt(() => window[area].removeItem(PREFIX + name));
}

export function newConversation() {
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), updated: 0, messages: [] };
}

export function conversations() {
  const names = attempt(() => Object.keys(localStorage)) ?? [];
  return names
    .filter((name) => name.startsWith(PREFIX + CONVERSATION))
    .map((name) => load(name.slice(PREFIX.length)))
    .filter((item) => item?.messages?.[0] && item.messages.every?.((m) => typeof m?.content === "string"))
    .sort((a, b) => b.updated - a.updated);
}

export function saveConversation(conversation) {
  conversation.updated = Date.now();
  return save(CONVERSATION + conversation.id, conversation);
}

export function removeConversation(conversation) {
  remove(CONVERSATION + conversation.id);
}
