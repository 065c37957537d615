// Requests to the gateway. A refused key is asked for again, and the request repeated.

import * as store from "./store.js";

let key = (store.load("key", "sessionStorage") ?? store.load("key"))?.key ?? "";

export const hasKey = () => key !== "";

export function forgetKey() {
  key = "";
  store.remove("key");
  store.remove("key", "sessionStorage");
}

async function askForKey() {
  const dialog = document.getElementById("key");
  const form = dialog.querySelector("form");
  document.getElementById("key-refused").hidden = !key;
  form.reset();
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue !== "connect") return false;
  forgetKey();
  key = form.elements.key.value.trim();
  store.save("key", { key }, form.elements.remember.checked ? "localStorage" : "sessionStorage");
  return true;
}

async function request(path, options = {}) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The gateway cannot be reached; check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey())) return request(path, options);
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The gateway answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function properties() {
  return (await request("props")).json();
}

// Yields the chunks of one streamed reply.
export async function* reply(conversation, messages, settings, signal) {
  const { system, reasoning_effort, version, ...numbers } = settings;
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  const turns = messages
    .filter((message) => message.content)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  const body = JSON.stringify({
    messages: system?.trim() ? [{ role: "system", content: system }, ...turns] : turns,
    stream: true,
    reasoning_effort: reasoning_effort || undefined,
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
  });
  const headers = { "Content-Type": "application/json", "X-Session-Id": `chat-${conversation.id}` };
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the gateway was lost.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
