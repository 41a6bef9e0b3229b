// DOM helpers that every page uses.

const SVG_TAGS = new Set(["svg", "image", "path", "line", "circle", "text", "title"]);

export const query = (selector, root = document) => root.querySelector(selector);
export const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
export const readJsonElement = (selector, root = document) => JSON.parse(query(selector, root).textContent);

const isPresent = (value) => value !== false && value !== null && value !== undefined;

/** Replace the children of `element`, skipping false, null and undefined. Strings become text nodes, never markup. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().filter(isPresent));
}

/** Create an HTML or SVG element. An attribute whose value is a function becomes an event handler. */
export function createElement(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value);
  }
  setChildren(element, ...children);
  return element;
}

export const createTag = (text, severity = "") => createElement("span", { class: `tag ${severity}` }, text);

export const createButton = (label, onclick, attributes = {}) =>
  createElement("button", { type: "button", onclick, ...attributes }, label);

/** Set aria-pressed on the buttons under `root` whose `data-<attribute>` equals `value`, and clear it on the others. */
export function setPressedButton(root, attribute, value) {
  for (const button of queryAll(`button[data-${attribute}]`, root)) {
    button.setAttribute("aria-pressed", button.dataset[attribute] === String(value));
  }
}

/**
 * Call `handleKey(key, event)` for each key that is not typed into a field or a dialog.
 *
 * Letters are lower case, with the prefix "Control+" while Control or Command is held. A truthy return value
 * prevents the browser's default action.
 */
export function addKeyHandler(handleKey) {
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.closest?.("select, input[type=text], input[type=search], dialog");
    if (isTyping || event.altKey || event.defaultPrevented) return;
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (handleKey(event.ctrlKey || event.metaKey ? `Control+${key}` : key, event)) event.preventDefault();
  });
}
