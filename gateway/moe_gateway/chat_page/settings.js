// The settings dialog and the theme switch.

import { forgetKey, hasKey } from "./gateway.js";
import * as store from "./store.js";

const THEMES = ["auto", "light", "dark"];
const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");
const forget = document.getElementById("forget-key");
const switcher = document.getElementById("theme");

export let settings = store.load("settings") ?? {};

export function showDefaults(defaults) {
  for (const name of ["temperature", "top_k", "top_p", "min_p", "presence_penalty"]) {
    form.elements[name].placeholder = Number(defaults[name].toFixed(3));
  }
}

function setTheme(name) {
  document.documentElement.dataset.theme = name;
  switcher.textContent = `Theme: ${name}`;
}

document.getElementById("open-settings").onclick = () => {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  forget.hidden = !hasKey();
  dialog.showModal();
};
form.onsubmit = () => {
  settings = Object.fromEntries(new FormData(form));
  store.save("settings", settings);
};
forget.onclick = () => {
  forgetKey();
  forget.hidden = true;
};
for (const cancel of document.querySelectorAll("dialog .cancel")) {
  cancel.onclick = () => cancel.closest("dialog").close();
}
switcher.onclick = () => {
  const name = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length];
  setTheme(name);
  store.save("theme", { name });
};
setTheme(store.load("theme")?.name ?? "auto");
