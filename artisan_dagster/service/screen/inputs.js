// Selects the input and the sample. The selection persists when the operator changes.

import { callApi, LatestTaskRunner } from "./api.js";
import {
  createButton,
  createCard,
  setChildren,
  h,
  createLabelledField,
  createMutedText,
  renderError,
} from "./elements.js";
import { formatCount, toJson } from "./numbers.js";

const MAX_INPUTS_WITHOUT_SEARCH = 15;

const getInputId = (item) => item.input.table_id ?? item.input.source_id;
const getInputKey = (item) => toJson([item.label, getInputId(item)]);
const getDefaultContent = (item) =>
  (item?.columns ?? []).filter(({ role }) => role === "content").map(({ name }) => name);

/** Parse the URL's `content`. If it is malformed, select no column, and the card shows an error. */
function parseLinkedContent(text) {
  try {
    return [JSON.parse(text)].flat();
  } catch {
    return [];
  }
}

export class InputSelector {
  /** A promise that resolves when the latest request for the list has succeeded or failed. */
  loaded;
  #loadTask = new LatestTaskRunner();
  #hasLoaded = false;
  #items;
  #selected;
  /** The selected table, if its step has since produced a newer one. */
  #superseded;
  #linked = {};
  /** The URL's sample size, until `applySampleLimits` consumes it. */
  #linkedSize;
  #content = new Set();
  #callsModel = false;
  #defaultSize;
  #status = h("div");
  #columns = h("div");
  #select = h("select", { onchange: () => this.#selectInput(this.#items[this.#select.value]) });
  #search = h("input", {
    type: "search",
    hidden: true,
    placeholder: "Search by name, then Enter",
    "aria-label": "Search inputs",
    onchange: () => this.#fetchInputs(),
  });
  #size = h("input", {
    type: "number",
    min: 1,
    required: true,
    oninput: () => this.#handleChange(),
  });
  #seed = h("input", {
    type: "number",
    min: 0,
    max: 2 ** 32 - 1,
    value: 0,
    required: true,
    oninput: () => this.#handleChange(),
  });
  #error = h("p.error", { role: "alert" });

  constructor(session, onChange) {
    this.limits = session.limits;
    this.onChange = onChange;
    this.#size.value = this.limits.sample_rows;
    this.element = createCard(
      "Input",
      createButton("Refresh", () => this.#fetchInputs(), {
        class: "subtle",
        "aria-label": "Refresh inputs",
      }),
      this.#search,
      createLabelledField("Table or file", this.#select),
      this.#status,
      this.#columns,
      h(
        "div.pair",
        null,
        createLabelledField("Sample rows", this.#size),
        createLabelledField("Sample seed", this.#seed),
      ),
      this.#error,
    );
  }

  /** Fetch the inputs if necessary, and select the sample that the URL state names. */
  loadInputs({ table, file, content, rows, seed }) {
    const requested = table ?? file;
    if (requested) {
      this.#linked = { table, file, content };
      this.#linkedSize = rows ?? null;
      this.#seed.value = seed ?? 0;
    }
    if (requested && this.#selected && requested === getInputId(this.#selected))
      this.#selectInput(this.#selected, true);
    else if (requested || !this.#hasLoaded) this.#fetchInputs(requested);
    this.#hasLoaded = true;
  }

  /** Model calls cost money, so `callsModel` selects the smaller sample limits. */
  applySampleLimits(callsModel) {
    const getLimit = (name) =>
      this.limits[name.replace("sample", callsModel ? "model_sample" : "sample")];
    this.#defaultSize = getLimit("sample_rows");
    if (callsModel !== this.#callsModel || this.#linkedSize !== undefined)
      this.#size.value = this.#linkedSize ?? this.#defaultSize;
    this.#linkedSize = undefined;
    this.#size.max = getLimit("max_sample_rows");
    this.#callsModel = callsModel;
    this.#validateFields();
  }

  get columns() {
    return this.#selected && !this.#selected.error
      ? this.#selected.columns.map(({ name }) => name)
      : null;
  }

  /** Return the selection as URL state, omitting default values. */
  getUrlState() {
    const [rows, seed] = [this.#size.valueAsNumber, this.#seed.valueAsNumber];
    const sampling = { rows: rows !== this.#defaultSize && rows, seed };
    if (!this.#selected) return { ...this.#linked, ...sampling };
    const { table_id: table, source_id: file } = this.#selected.input;
    const checkedColumns = toJson((this.columns ?? []).filter((name) => this.#content.has(name)));
    const content = checkedColumns !== toJson(getDefaultContent(this.#selected)) && checkedColumns;
    return { table, file, content, ...sampling };
  }

  /** Return the input and sample fields of a request, or null if there is no valid selection. */
  getSampleRequest() {
    if (!this.columns || this.#error.textContent) return null;
    const getRoleEntry = (name) => [name, this.#content.has(name) ? "content" : "metadata"];
    const { table: table_id, file: source_id } = this.getUrlState();
    const input = table_id
      ? { table_id }
      : { source_id, column_roles: Object.fromEntries(this.columns.map(getRoleEntry)) };
    return { input, sample_size: this.#size.valueAsNumber, seed: this.#seed.valueAsNumber };
  }

  #fetchInputs(requested) {
    if (requested) this.#selectInput(undefined);
    setChildren(this.#status, createMutedText("Looking for inputs…"));
    this.loaded = this.#loadTask.run(
      async (signal) => {
        const listInputs = (search) =>
          callApi(`/inputs?${new URLSearchParams({ search })}`, { signal });
        const { inputs, truncated } = await listInputs(this.#search.value);
        const isRequested = (item) => [getInputId(item), item.label].includes(requested);
        let selected = this.#selected;
        if (requested) {
          selected =
            inputs.find(isRequested) ??
            (await listInputs(requested.split("/").at(-1))).inputs.find(isRequested);
        } else if (!this.#items?.length) selected ??= inputs.find((item) => !item.error);
        selected =
          (selected && inputs.find((item) => getInputKey(item) === getInputKey(selected))) ??
          selected;
        const unlisted = selected && !inputs.includes(selected);
        this.#items = unlisted ? [selected, ...inputs] : inputs;
        this.#superseded =
          unlisted && inputs.some(({ label }) => label === selected.label) && selected;
        if (truncated || inputs.length > MAX_INPUTS_WITHOUT_SEARCH) this.#search.hidden = false;
        this.#renderOptions(selected);
        this.#selectInput(selected, Boolean(requested));
        if (requested && !selected) {
          setChildren(
            this.#status,
            renderError({ message: `The link's input was not found: ${requested}` }),
          );
        } else if (truncated)
          this.#status.append(createMutedText("There are more. Search to find them."));
      },
      (error) => setChildren(this.#status, renderError(error)),
    );
  }

  #renderOptions(selected) {
    const createOption = (item, value) =>
      h(
        "option",
        { value, selected: item === selected },
        item.label,
        item === this.#superseded && ", earlier",
        item.rows != null && ` (${formatCount(item.rows, "row")})`,
      );
    const createGroup = (kind, label) => {
      const options = this.#items.flatMap((item, index) =>
        item.kind === kind ? [createOption(item, index)] : [],
      );
      return options.length > 0 && h("optgroup", { label }, options);
    };
    const placeholder = !selected && h("option", { value: "", selected: true }, "Choose…");
    setChildren(
      this.#select,
      placeholder,
      createGroup("table", "Stored tables"),
      createGroup("file", "Source files"),
    );
  }

  #selectInput(item, linked = false) {
    if (linked || toJson(item) !== toJson(this.#selected)) {
      const linkedColumns = linked && item?.kind === "file" && this.#linked.content;
      const content = linkedColumns ? parseLinkedContent(linkedColumns) : getDefaultContent(item);
      const hasColumn = (name) => item.columns.some((column) => column.name === name);
      this.#content = new Set(content.every(hasColumn) ? content : []);
    }
    this.#selected = item;
    const empty = this.#items?.length === 0 && !this.#search.value;
    setChildren(
      this.#status,
      item?.error && renderError({ message: item.error }),
      empty &&
        createMutedText(
          "The store has no tables. Run a recipe, or serve files with ",
          h("code", null, "--folder"),
          ".",
        ),
    );
    setChildren(this.#columns, this.columns && this.#renderColumnRoles(item));
    this.#handleChange();
  }

  #renderColumnRoles({ kind, columns }) {
    if (kind === "table") {
      const joinColumnNames = (role) =>
        columns
          .filter((column) => column.role === role)
          .map(({ name }) => name)
          .join(", ");
      const metadata = joinColumnNames("metadata") && ` Metadata: ${joinColumnNames("metadata")}.`;
      return h(
        "p.help",
        null,
        "Content: ",
        h("strong", null, joinColumnNames("content")),
        ".",
        metadata,
      );
    }
    const createCheckbox = ({ name, type }) => {
      const onchange = (event) => {
        this.#content[event.target.checked ? "add" : "delete"](name);
        this.#handleChange();
      };
      const checked = this.#content.has(name);
      return h(
        "label.check",
        { title: type },
        h("input", { type: "checkbox", onchange, checked }),
        name,
      );
    };
    const legend = h("legend", null, "Content columns");
    return h("fieldset.field", null, legend, h("div.choices", null, columns.map(createCheckbox)));
  }

  #validateFields() {
    const errors = [
      [this.#size, `A sample has 1 to ${formatCount(Number(this.#size.max), "row")}.`],
      [this.#seed, `The seed must be an integer from 0 to ${this.#seed.max}.`],
    ].map(([input, message]) => {
      input.ariaInvalid = String(!input.validity.valid);
      return !input.validity.valid && message;
    });
    const noContent = this.columns && !this.#content.size && "Choose at least one content column.";
    setChildren(this.#error, [...errors, noContent].filter(Boolean).join(" "));
  }

  #handleChange() {
    this.#validateFields();
    this.onChange();
  }
}
