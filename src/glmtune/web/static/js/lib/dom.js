// Build elements. A string only ever becomes a text node, so no record, reply or file name can be markup.

/** Make an element from "tag.class.class", optional attributes, and children. `onclick` and the like are listeners. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...content);
}

/** Replace an element's children. Lists are flattened, and null, false and "" are left out. */
export function fill(element, ...content) {
  element.replaceChildren(...content.flat(Infinity).filter((each) => each != null && each !== false && each !== ""));
  return element;
}

const shownFor = new WeakMap();

/** Fill an element only if `key` has changed, so that polling keeps the focus, the selection and open folds. */
export function refill(element, key, render) {
  const text = JSON.stringify(key ?? null);
  if (shownFor.get(element) === text) return;
  shownFor.set(element, text);
  const hadFocus = element.contains(document.activeElement);
  fill(element, render());
  if (hadFocus) element.querySelector("button, a")?.focus({ preventScroll: true });
}

let ids = 0;
export const newId = () => `id-${++ids}`;

/** The address of a screen, such as link("runs", { run }). */
export function link(screen, parameters = {}) {
  const query = new URLSearchParams(parameters).toString();
  return `#${screen}${query && "?"}${query}`;
}
