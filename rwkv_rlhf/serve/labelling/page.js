// The labelling page: its state, its requests to the server, and its keys.

import { drawTurn, element } from "./page.turns.js";

const KEYS = {
  1: "left", ArrowLeft: "left", 2: "right", ArrowRight: "right",
  t: "tie", b: "both bad", s: "skip",
};
const MIN_LOOK_MILLISECONDS = 400; // a quicker answer was meant for the pair before
const TIMEOUT_MILLISECONDS = 30_000;
const byId = (id) => document.getElementById(id);
const choiceButtons = document.querySelectorAll("[data-choice]");

let labeller = sessionStorage.getItem("labeller") ?? localStorage.getItem("labeller");
let view = null;
let isBusy = false;
let lookTimer = null;

// A comment is kept in the browser from when it is typed until the server has stored it.
const draftName = () => `comment ${view.digest} ${view.labeller}`;
const mayAnswer = () => view?.pair != null && !isBusy && lookTimer === null;

function updateControls() {
  document.body.ariaBusy = String(isBusy);
  byId("waiting").hidden = !isBusy;
  byId("comment").readOnly = isBusy || view?.pair == null;
  byId("undo").disabled = isBusy || !view?.done;
  for (const button of choiceButtons) button.disabled = !mayAnswer();
}

function say(kind, message) {
  Object.assign(byId(kind), { textContent: message, hidden: !message });
}

function drawPair() {
  for (const id of ["prompt", "left", "right"]) {
    const turns = view?.[id] ?? [];
    const showsRoles = id === "prompt" || turns.length > 1;
    byId(id).replaceChildren(...turns.map((x) => drawTurn(x, showsRoles, byId("plain").checked)));
  }
  document.querySelectorAll("#pair .picture").forEach((button, index) => {
    button.onclick = () => call("image", { pair: view.pair, digest: view.digest, index }, openImage);
  });
}

async function show(response) {
  view = await response.json();
  const hasPair = view.pair !== null;
  const agreement = view.compared ? ` · people agree in ${view.agreed} of ${view.compared}` : "";
  byId("count").textContent = `${view.done} done, ${view.remaining} left${agreement}`;
  Object.assign(byId("progress"), { max: view.done + view.remaining, value: view.done, hidden: false });
  byId("person").textContent = view.labeller;
  byId("comment").value = localStorage.getItem(draftName()) ?? view.comment ?? "";
  byId("sign-in").hidden = true;
  byId("main").hidden = byId("controls").hidden = false;
  byId("pair").hidden = !hasPair;
  say("finished", hasPair ? "" : view.remaining
    ? "Other labellers have the remaining pairs open. This page will check again shortly."
    : "Nothing is left for you. Thank you!");
  say("notice", view.applied === false
    ? "Your last action was saved already, here or in another tab, so this one was not applied."
    : view.choice ? `You had answered "${view.choice}". Answer again to keep or change that.` : "");
  for (const button of choiceButtons) {
    button.ariaPressed = String(button.dataset.choice === view.choice);
  }
  drawPair();
  clearTimeout(lookTimer);
  lookTimer = setTimeout(() => {
    lookTimer = null;
    updateControls();
  }, MIN_LOOK_MILLISECONDS);
  // Focus the main area, so that keys scroll it and Space does not press the last button again.
  Object.assign(byId("main"), { scrollTop: 0, tabIndex: -1 }).focus();
}

async function openImage(response) {
  byId("full-image").src = (await response.json()).image;
  byId("viewer").showModal();
}

async function download(response) {
  const href = URL.createObjectURL(await response.blob());
  Object.assign(element("a", ""), { href, download: "labels.jsonl" }).click();
}

function signIn(field) {
  view = null;
  byId("main").hidden = byId("controls").hidden = byId("notice").hidden = true;
  byId("sign-in").hidden = false;
  byId("name").value = labeller ?? "";
  byId(field).select();
  byId(field).focus();
}

async function send(route, body) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and a key may be in any script.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(`label/${route}`, { headers, ...body && {
    method: "POST",
    body: JSON.stringify({ labeller, ...body }),
    signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS),
  } });
  if (response.status === 401) {
    byId("key-label").hidden = false;
    signIn("key");
    throw new Error(key ? "That key is wrong." : "This server needs its key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Sends one request at a time. The page moves on only once the server has stored the answer.
async function call(route, body, onSuccess = show) {
  if (isBusy) return;
  isBusy = true;
  updateControls();
  try {
    await onSuccess(await send(route, body));
    say("error", "");
  } catch (error) {
    say("error", error.name === "Error" ? error.message
      : "The server does not answer. Once it runs, repeat your last action. It will count once.");
  } finally {
    isBusy = false;
    updateControls();
  }
}

function answer(choice) {
  if (!mayAnswer()) return;
  const { pair, digest, actions } = view;
  const draft = draftName();
  call("answer", { pair, digest, actions, choice, comment: byId("comment").value }, async (response) => {
    await show(response);
    if (view.applied) localStorage.removeItem(draft);
  });
}

// Returns a key's letter or digit. On a layout of another script, that goes by the key's place.
function shortcutOf(event) {
  const place = /^(?:Key|Digit)(.)$/.exec(event.code)?.[1];
  const goesByPlace = /^[^ -~]$/.test(event.key) || (/\d/.test(place) && !event.shiftKey);
  const key = goesByPlace && place ? place : event.key;
  return key.length === 1 ? key.toLowerCase() : key;
}

for (const button of choiceButtons) {
  // The second click of a slow double click would answer a pair that no one has seen.
  button.onclick = (event) => event.detail > 1 || answer(button.dataset.choice);
}
byId("undo").onclick = () => call("undo", { actions: view.actions });
byId("export").onclick = () => call("export", null, download);
byId("person").onclick = () => isBusy || signIn("name");
byId("comment").oninput = () => localStorage.setItem(draftName(), byId("comment").value);
byId("viewer").onclick = () => byId("viewer").close();
byId("plain").checked = localStorage.getItem("plain") === "true";
byId("plain").onchange = () => {
  localStorage.setItem("plain", byId("plain").checked);
  drawPair();
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  labeller = byId("name").value.trim();
  for (const storage of [localStorage, sessionStorage]) storage.setItem("labeller", labeller);
  if (byId("key").value) sessionStorage.setItem("key", byId("key").value.trim());
  call("next", {});
};

document.onkeydown = (event) => {
  const isModified = event.ctrlKey || event.metaKey || event.altKey;
  if (!view || byId("viewer").open || isModified || event.repeat || event.isComposing) return;
  const key = shortcutOf(event);
  if (event.target === byId("comment")) {
    if (key === "Enter" || key === "Escape") byId("main").focus();
    return;
  }
  if (KEYS[key]) answer(KEYS[key]);
  else if (key === "u") byId("undo").click();
  else if (key === "p") byId("plain").click();
  else if (key === "c") byId("comment").focus();
  else return;
  event.preventDefault();
};

setInterval(() => view?.pair === null && view.remaining && call("next", {}), 15_000);
if (labeller) call("next", {});
else signIn("name");
