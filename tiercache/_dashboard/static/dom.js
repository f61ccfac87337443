// Building the page. Strings become text nodes and never markup, since clients choose the names.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

export const note = (...children) => html("p", { class: "note" }, ...children);

export const small = (...children) => html("small", {}, ...children);

export const name = (text) => html("span", { class: "name" }, text || "(no name)");

export const pill = (kind, text) => html("span", { class: `pill ${kind}` }, text);

/** A bar of `[class, share]` parts. It is decoration: the figures stand beside it. */
export function bar(...parts) {
  let start = 0;
  const rects = parts.map(([kind, share]) => {
    start += share;
    return svg("rect", { class: kind, x: `${100 * (start - share)}%`, width: `${100 * share}%`, height: "100%" });
  });
  return svg("svg", { class: "bar", "aria-hidden": "true" }, rects);
}

/** Give `parent` these children. What is unchanged stays, and with it a selection or a screen reader's place. */
export function show(parent, ...children) {
  const wanted = [...fill(document.createDocumentFragment(), {}, children).childNodes];
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (!old.isEqualNode(child)) show(old, ...child.childNodes);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}
