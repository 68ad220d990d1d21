// The labelling page. Prompts and replies are only ever set as textContent, never parsed as HTML.

const KEYS = {
  1: "left", ArrowLeft: "left", 2: "right", ArrowRight: "right",
  t: "tie", b: "both bad", s: "skip",
};
const byId = (id) => document.getElementById(id);
const choiceButtons = document.querySelectorAll("[data-choice]");

let labeller = sessionStorage.labeller ?? localStorage.labeller;
let view = null;
let isBusy = false;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function text(words) {
  return Object.assign(element("div", "text"), { textContent: words, dir: "auto" });
}

function folded(title, words) {
  return words && element("details", "", element("summary", "", title), text(words));
}

function wordsAndImages(turn) {
  if (!turn.images.length) return [text(turn.text)];
  return turn.text.split("<image>").flatMap((words, index) => [
    words.trim() && text(words.trim()),
    turn.images[index] && Object.assign(element("img", ""), { src: turn.images[index], alt: "The user's image" }),
  ]);
}

function showTurns(id, turns) {
  const showsRoles = id === "prompt" || turns.length > 1;
  byId(id).replaceChildren(...turns.map((turn) => element(
    "div", "turn",
    showsRoles && element("div", "role", turn.role),
    folded("Tools", turn.tools),
    folded("Reasoning", turn.reasoning),
    ...wordsAndImages(turn),
  )));
}

function show(next) {
  view = next;
  const hasPair = view.pair !== null;
  const agreement = view.compared
    ? ` · people agree in ${view.agreed} of ${view.compared}` : "";
  byId("count").textContent = `${view.done} done, ${view.remaining} left${agreement}`;
  Object.assign(byId("progress"), { max: view.done + view.remaining, value: view.done, hidden: false });
  byId("person").textContent = labeller;
  byId("comment").value = view.comment ?? "";
  byId("sign-in").hidden = true;
  byId("main").hidden = byId("controls").hidden = false;
  byId("pair").hidden = !hasPair;
  byId("finished").hidden = hasPair;
  byId("finished").textContent = view.remaining
    ? "Other labellers have the remaining pairs open. This page will check again shortly."
    : "Nothing is left for you. Thank you!";
  byId("undo").disabled = !view.done;
  for (const button of choiceButtons) button.disabled = !hasPair;
  if (hasPair) for (const id of ["prompt", "left", "right"]) showTurns(id, view[id]);
  // Focus the main area, so that keys scroll it and Space does not press the last button again.
  Object.assign(byId("main"), { scrollTop: 0, tabIndex: -1 }).focus();
}

function askForName() {
  view = null;
  byId("main").hidden = byId("controls").hidden = true;
  byId("sign-in").hidden = false;
  byId("name").value = labeller ?? "";
  byId("name").focus();
}

// Sends one API request at a time. The page moves on only once the server has stored the answer.
async function call(route, body, onSuccess = async (response) => show(await response.json())) {
  if (isBusy) return;
  isBusy = true;
  try {
    const headers = { "Content-Type": "application/json" };
    if (sessionStorage.key) headers.Authorization = `Bearer ${sessionStorage.key}`;
    const post = body && { method: "POST", body: JSON.stringify({ labeller, ...body }) };
    const response = await fetch(`label/${route}`, { headers, ...post });
    if (response.status === 401) {
      byId("key-label").hidden = false;
      askForName();
      throw new Error("This server needs its key.");
    }
    if (!response.ok) throw new Error((await response.json()).error.message);
    await onSuccess(response);
    byId("error").hidden = true;
  } catch (error) {
    const isOffline = error instanceof TypeError;
    byId("error").textContent = isOffline
      ? "The server does not answer. Start it again, and repeat your last answer." : error.message;
    byId("error").hidden = false;
  } finally {
    isBusy = false;
  }
}

function answer(choice) {
  const { pair, digest } = view;
  if (pair !== null) call("answer", { pair, digest, choice, comment: byId("comment").value });
}

async function download(response) {
  const href = URL.createObjectURL(await response.blob());
  Object.assign(element("a", ""), { href, download: "labels.jsonl" }).click();
}

for (const button of choiceButtons) {
  // The second click of a double click would answer a pair that no one has seen.
  button.onclick = (event) => event.detail > 1 || answer(button.dataset.choice);
}
byId("undo").onclick = () => call("undo", {});
byId("export").onclick = () => call("export", null, download);
byId("person").onclick = askForName;
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  labeller = localStorage.labeller = sessionStorage.labeller = byId("name").value.trim();
  if (byId("key").value) sessionStorage.key = byId("key").value;
  call("next", {});
};

document.onkeydown = (event) => {
  const isModified = event.ctrlKey || event.metaKey || event.altKey;
  if (!view || isModified || event.repeat || event.isComposing) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.target === byId("comment")) {
    if (key === "Enter" || key === "Escape") byId("main").focus();
    return;
  }
  if (KEYS[key]) answer(KEYS[key]);
  else if (key === "u") byId("undo").click();
  else if (key === "c") byId("comment").focus();
  else return;
  event.preventDefault();
};

setInterval(() => view?.pair === null && view.remaining && call("next", {}), 15_000);
if (labeller) call("next", {});
else askForName();
