// The list of operators. It is a single tab stop, and the arrow keys move the focus within it.

import { buildUrl, interceptClick } from "./url-state.js";
import { callApi } from "./api.js";
import { setChildren, h, createStateBadge, getStateLabel } from "./elements.js";
import { formatCount, toJson } from "./numbers.js";

const isSameOperator = (left, right) =>
  left.name === right.name && left.provider === right.provider;

const pickPreferredVersion = (entries) =>
  entries.find((entry) => entry.current) ??
  entries.findLast((entry) => entry.state === "allowed") ??
  entries.at(-1);

export class Catalog {
  #entries = [];
  #selected;
  #links = new Map();
  #list = h("ul", { onkeydown: (event) => this.#handleListKey(event) });
  #count = h("p.muted", { role: "status" });
  #search = h("input", {
    type: "search",
    placeholder: "Search operators",
    "aria-label": "Search operators",
    oninput: () => this.#renderList(),
    onkeydown: (event) => this.#handleSearchKey(event),
  });
  #kind = h("select", { "aria-label": "Kind", onchange: () => this.#renderList() });
  #state = h("select", { "aria-label": "State", onchange: () => this.#renderList() });

  constructor(onOpen) {
    this.onOpen = onOpen;
    const filters = h("div.filters", null, this.#search, this.#kind, this.#state, this.#count);
    this.element = h("nav.catalog", { "aria-label": "Catalog" }, filters, this.#list);
  }

  async loadOperators(signal) {
    const { operators } = await callApi("/operators", { signal });
    if (toJson(operators) === toJson(this.#entries)) return;
    this.#entries = operators;
    this.#setFilterOptions(this.#kind, "kind", "Any kind", String);
    this.#setFilterOptions(this.#state, "state", "Any state", getStateLabel);
    this.#renderList();
  }

  /** Select the operator that the URL state names, and return its entry. */
  selectOperator({ operator, version, provider }) {
    const matchesState = (entry) =>
      entry.name === operator &&
      (!version || entry.version === version) &&
      (!provider || entry.provider === provider);
    this.#selected = pickPreferredVersion(this.#entries.filter(matchesState));
    this.#markSelected();
    return this.#selected;
  }

  getVersions(entry) {
    return this.#entries.filter((other) => isSameOperator(entry, other));
  }

  /** Scroll the list, and not the page, to the selected operator. */
  scrollToSelected() {
    const link = this.#list.querySelector("[aria-current]")?.getBoundingClientRect();
    const list = this.#list.getBoundingClientRect();
    if (link && (link.top < list.top || link.bottom > list.bottom)) {
      this.#list.scrollTop += link.top - list.top - (list.height - link.height) / 2;
    }
  }

  #setFilterOptions(select, field, anyLabel, formatLabel) {
    const values = [...new Set(this.#entries.map((entry) => entry[field]).filter(Boolean))].sort();
    const createOption = (value) =>
      h("option", { value, selected: value === select.value }, formatLabel(value));
    setChildren(select, h("option", { value: "" }, anyLabel), values.map(createOption));
  }

  #matchesFilters(entry) {
    const text = [entry.name, entry.description, entry.provider, entry.kind]
      .join(" ")
      .toLowerCase();
    return (
      this.#search.value
        .toLowerCase()
        .split(/\s+/)
        .every((word) => text.includes(word)) &&
      ["", entry.kind].includes(this.#kind.value) &&
      ["", entry.state].includes(this.#state.value)
    );
  }

  #renderList() {
    const matching = this.#entries.filter((entry) => this.#matchesFilters(entry));
    const query = this.#search.value.trim().toLowerCase();
    const getSortKey = (entry) =>
      [!entry.name.startsWith(query), entry.provider !== "native", entry.name].join();
    const visible = matching
      .filter(
        (entry) =>
          entry === pickPreferredVersion(matching.filter((other) => isSameOperator(entry, other))),
      )
      .sort((left, right) => (getSortKey(left) < getSortKey(right) ? -1 : 1));
    this.#links = new Map(visible.map((entry) => [this.#createLink(entry), entry]));
    setChildren(
      this.#list,
      [...this.#links.keys()].map((link) => h("li", null, link)),
    );
    setChildren(this.#count, formatCount(visible.length, "operator"));
    this.#markSelected();
  }

  #createLink(entry) {
    const state = { operator: entry.name, version: entry.version, provider: entry.provider };
    const versionCount = this.getVersions(entry).length;
    const details = [
      entry.kind,
      entry.provider,
      entry.version.replace(/^\d/, "v$&"),
      versionCount > 1 && `${versionCount - 1} more`,
    ];
    return h(
      "a",
      {
        href: buildUrl(state),
        title: entry.description,
        onclick: interceptClick(() => this.onOpen(state)),
      },
      h(
        "span.name",
        null,
        entry.name.split(/(?<=_)/).map((part) => [part, h("wbr")]),
      ),
      " ",
      entry.state !== "allowed" && createStateBadge(entry.state),
      h("span.metadata", null, details.filter(Boolean).join(" · ")),
    );
  }

  #markSelected() {
    const links = [...this.#links.keys()];
    const selectedLink = links.find(
      (link) => this.#selected && isSameOperator(this.#links.get(link), this.#selected),
    );
    for (const link of links) {
      link.ariaCurrent = link === selectedLink ? "true" : null;
      link.tabIndex = link === (selectedLink ?? links[0]) ? 0 : -1;
    }
  }

  #handleSearchKey(event) {
    const [first] = this.#links.keys();
    if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Enter") first?.click();
    else first?.focus();
  }

  #handleListKey(event) {
    const links = [...this.#links.keys()];
    const index = links.indexOf(event.target);
    const targetIndex = {
      ArrowDown: index + 1,
      ArrowUp: index - 1,
      Home: 0,
      End: links.length - 1,
    }[event.key];
    if (targetIndex === undefined || index < 0) return;
    event.preventDefault();
    if (targetIndex < 0) return this.#search.focus();
    if (targetIndex === links.length) return;
    for (const link of links) link.tabIndex = link === links[targetIndex] ? 0 : -1;
    links[targetIndex].focus();
  }
}
