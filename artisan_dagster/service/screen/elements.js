// DOM constructors. Strings only become text nodes or attribute values, never HTML.

let lastId = 0;
export const createId = () => `id-${++lastId}`;

const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child || child === 0);

/** Create an element from "tag.class.class". An attribute named `onNAME` is a listener. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  return setChildren(element, children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
  return element;
}

export const createButton = (label, onclick, attributes) =>
  h("button", { type: "button", onclick, ...attributes }, label);

export const createMutedText = (...text) => h("p.muted", null, text);

export function createLabelledField(label, control) {
  control.id ||= createId();
  return h("div.field", null, h("label", { for: control.id }, label), control);
}

export function createCard(title, actions, ...body) {
  const id = createId();
  const head = h("header", null, h("h2", { id }, title), actions);
  return h("section.card", { "aria-labelledby": id }, head, body);
}

export function createTable(headings, rows) {
  const head = headings.map((heading) => h("th", { scope: "col" }, heading));
  const createCells = (row) =>
    row.map((cell, index) => h("td", { "data-label": headings[index] }, cell));
  const body = rows.map((row) => h("tr", null, createCells(row)));
  return h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, body));
}

export const renderError = (error) =>
  h(
    "p.notice.danger",
    { role: "alert" },
    error.message,
    " ",
    error.code && h("code", null, error.code),
  );

const STATES = {
  allowed: ["Allowed", "success"],
  not_allowed: ["Not allowed", "warn"],
  not_installed: ["Not installed", "warn"],
  invalid_manifest: ["Invalid manifest", "danger"],
  failed_to_load: ["Failed to load", "danger"],
  duplicate: ["Duplicate", "danger"],
};

export const createBadge = (text, tone = "plain") => h(`span.badge.${tone}`, null, text);
export const getStateLabel = (state) => STATES[state][0];
export const createStateBadge = (state) => createBadge(...STATES[state]);

/** Render a row's text, isolating its writing direction from the adjacent text. */
export function renderRowText(text) {
  if (text == null || !text.trim()) {
    return h("p.text.absent", null, text == null ? "null" : text ? "only whitespace" : "empty");
  }
  return h("p.text", { dir: "auto" }, text);
}
