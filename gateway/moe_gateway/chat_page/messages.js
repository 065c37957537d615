// One message on the page.

import { button, copyButton, element, reconcile } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = { stopped: "stopped", length: "cut off at the token limit" };

// `resend` gets the edited text.
export function question(message, resend) {
  const node = element("article", { className: "user" });
  const show = () =>
    node.replaceChildren(
      element("div", { className: "bubble" }, [message.content]),
      element("footer", {}, [copyButton(() => message.content), button("Edit", edit, "when-idle")]),
    );
  const edit = () => {
    const field = element("textarea", { value: message.content, ariaLabel: "Edited message" });
    const submit = () => field.value.trim() && resend(field.value);
    sendOnEnter(field, submit);
    field.addEventListener("keydown", (event) => event.key === "Escape" && show());
    const buttons = [
      element("span", { className: "hint" }, ["Sending replaces everything after this message."]),
      button("Cancel", show),
      button("Send again", submit, "primary when-idle"),
    ];
    node.replaceChildren(field, element("footer", {}, buttons));
    field.focus();
  };
  show();
  return node;
}

// `update(streaming)` brings the node up to date with the message.
export function answer(message, retry) {
  const [summary, thoughts] = [element("summary"), element("div", { className: "prose" })];
  const reasoning = element("details", {}, [summary, thoughts]);
  const content = element("div", { className: "prose content" });
  const error = element("p", { className: "error", role: "alert" });
  const figures = element("span", { className: "figures" });
  const buttons = [copyButton(() => message.content), button("Retry", retry, "when-idle")];
  const footer = element("footer", {}, [...buttons, figures]);
  const node = element("article", { className: "assistant" }, [reasoning, content, error, footer]);
  const showThoughts = () => reasoning.open && reconcile(thoughts, markdown(message.reasoning));
  reasoning.ontoggle = showThoughts;

  function update(streaming) {
    node.ariaBusy = streaming;
    reasoning.hidden = !message.reasoning;
    summary.textContent = streaming && !message.content ? "Reasoning…" : "Reasoning";
    showThoughts();
    reconcile(content, markdown(message.content));
    error.textContent = message.error ?? "";
    error.hidden = !message.error;
    footer.hidden = streaming;
    figures.textContent = describe(message);
  }
  update(false);
  return { node, update };
}

export function sendOnEnter(field, send) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
}

function describe({ timings, ending }) {
  const count = (number) => number.toLocaleString("en");
  const parts = timings && [
    `${count(timings.predicted_n)} ${timings.predicted_n === 1 ? "token" : "tokens"}`,
    timings.predicted_per_second && `${timings.predicted_per_second.toFixed(1)} tok/s`,
    `prompt ${count(timings.cache_n + timings.prompt_n)} tokens, ${count(timings.cache_n)} cached, ` +
      `read in ${(timings.prompt_ms / 1000).toFixed(1)} s`,
  ];
  return [...(parts ?? []), ENDINGS[ending]].filter(Boolean).join(" · ");
}
