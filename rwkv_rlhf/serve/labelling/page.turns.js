// Draws the turns of a conversation. The only HTML that is parsed is the server's rendering of
// Markdown, in which all raw HTML is escaped.

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function drawPart(part, isPlain) {
  if (part.image) {
    const image = Object.assign(element("img", ""), { src: part.image, alt: "The user's image" });
    return Object.assign(element("button", "picture", image), { title: "Open at full size" });
  }
  const content = isPlain || !part.html
    ? { className: "text plain", textContent: part.text }
    : { className: "text markdown", innerHTML: part.html };
  return Object.assign(element("div", ""), content, { dir: "auto" });
}

function folded(title, content) {
  return element("details", "", element("summary", "", title), content);
}

function drawCall(call) {
  const title = element("div", "role", "Calls ", element("code", "", call.name));
  return element("div", "call", title, element("pre", "", call.arguments));
}

export function drawTurn(turn, showsRole, isPlain) {
  const isEmpty = !turn.parts.length && !turn.calls.length && !turn.tools;
  return element(
    "div", "turn",
    showsRole && element("div", "role", turn.role),
    turn.tools && folded("Tools", element("pre", "", turn.tools)),
    turn.reasoning.text && folded("Reasoning", drawPart(turn.reasoning, isPlain)),
    ...turn.parts.map((part) => drawPart(part, isPlain)),
    ...turn.calls.map(drawCall),
    isEmpty && element("div", "empty", "(empty)"),
  );
}
