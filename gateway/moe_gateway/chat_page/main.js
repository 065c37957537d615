// The open conversation, the list of the others, and the one reply that may be streaming.

import { button, element } from "./dom.js";
import * as gateway from "./gateway.js";
import { answer, question, sendOnEnter } from "./messages.js";
import { settings, showDefaults } from "./settings.js";
import * as store from "./store.js";

const RECONNECT_MS = 2000;
const $ = (id) => document.getElementById(id);

let current;
let streaming = null; // {conversation, message, abort, update}; it goes on while another is open

function notify(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

function keep(conversation) {
  if (conversation.deleted) return;
  const saved = store.saveConversation(conversation);
  notify(saved ? "" : "This conversation is not being saved: the browser's storage is full or off. Delete old ones.");
  showList();
}

function open(id) {
  const known = [streaming?.conversation, ...store.conversations()];
  current = known.find((other) => other?.id === id && !other.deleted) ?? store.newConversation();
  history.replaceState(null, "", `#${current.id}`);
  document.body.classList.remove("menu-open");
  showList();
  showMessages();
  $("draft").focus();
}

function showList() {
  const rows = store.conversations().map((conversation) => {
    const title = conversation.messages[0].content.trim().slice(0, 80);
    const erase = button("×", () => confirm(`Delete "${title}"?`) && discard(conversation));
    erase.ariaLabel = erase.title = "Delete";
    const className = conversation.id === current.id ? "current" : "";
    return element("li", { className }, [button(title, () => open(conversation.id), "title"), erase]);
  });
  $("conversations").replaceChildren(...rows);
}

function discard(conversation) {
  if (streaming?.conversation.id === conversation.id) {
    streaming.conversation.deleted = true;
    streaming.abort.abort();
  }
  store.removeConversation(conversation);
  open(current.id);
}

function showMessages() {
  const nodes = current.messages.map((message, index) => {
    if (message.role === "user") return question(message, (text) => ask(index, text));
    const last = () => index === current.messages.length - 1;
    const retry = () => (last() || confirm("Replace this reply and all that follows it?")) && ask(index);
    const { node, update } = answer(message, retry);
    if (message === streaming?.message) (streaming.update = update)(true);
    return node;
  });
  $("messages").replaceChildren(...nodes);
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function setStreaming(value) {
  streaming = value;
  document.body.classList.toggle("busy", value !== null);
  $("send").hidden = value !== null;
  $("stop").hidden = value === null;
}

// Follows the reply down the page, unless the reader has scrolled away from its end.
function follow(change) {
  const box = $("scroller");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

// Replaces the messages from `index` on with `text`, if there is one, and a new reply.
async function ask(index, text) {
  if (streaming) return;
  const earlier = current.messages.slice(0, index);
  if (text) earlier.push({ role: "user", content: text });
  const message = { role: "assistant", content: "", reasoning: "", ending: "stopped" };
  const job = { conversation: current, message, abort: new AbortController() };
  current.messages = [...earlier, message];
  setStreaming(job);
  keep(current);
  showMessages();
  let frame = 0;
  try {
    for await (const chunk of gateway.reply(current, earlier, settings, job.abort.signal)) {
      const { delta, finish_reason } = chunk.choices[0];
      message.content += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      if (finish_reason) Object.assign(message, { ending: finish_reason, timings: chunk.timings });
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => follow(() => job.update(true)));
    }
  } catch (error) {
    if (!job.abort.signal.aborted) Object.assign(message, { ending: "error", error: error.message });
  }
  cancelAnimationFrame(frame);
  setStreaming(null);
  follow(() => job.update(false));
  keep(job.conversation);
}

function send() {
  const text = $("draft").value;
  if (streaming || !text.trim()) return;
  $("draft").value = "";
  ask(current.messages.length, text);
}

async function connect() {
  try {
    const properties = await gateway.properties();
    $("model").textContent = document.title = properties.model_alias;
    showDefaults(properties.default_generation_settings.params);
    notify("");
  } catch (error) {
    notify(error.message);
    if (error.status !== 401) setTimeout(connect, RECONNECT_MS);
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
sendOnEnter($("draft"), send);
$("stop").onclick = () => streaming?.abort.abort();
$("new").onclick = () => open("");
$("menu").onclick = () => document.body.classList.toggle("menu-open");
$("scroller").onclick = $("draft").onfocus = () => document.body.classList.remove("menu-open");
addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("pagehide", () => streaming && keep(streaming.conversation));
addEventListener("storage", () => {
  const stored = store.conversations().find((other) => other.id === current.id);
  if (stored?.updated > current.updated) open(current.id); // another tab has added to it
  else showList();
});

open(location.hash.slice(1));
connect();
