// The params form, generated from a manifest's schema. Only the server validates the values.

import { createControl } from "./controls.js";
import {
  createButton,
  createCard,
  setChildren,
  h,
  createMutedText,
  createId,
  renderError,
} from "./elements.js";
import { toJson } from "./numbers.js";

const MAX_PLACEHOLDER_LENGTH = 32;

export class ParamsForm {
  #values = new Map();
  #fields = new Map();
  #errors = h("div");
  #columns = h("datalist", { id: createId() });

  constructor(schema, initialParams, { onChange, onSubmit }) {
    this.properties = new Map(Object.entries(schema.properties ?? {}));
    this.onChange = onChange;
    const [basic, advanced] = [[], []];
    const values = new Map(Object.entries(initialParams));
    for (const [name, propertySchema] of this.properties) {
      const value = values.get(name) ?? propertySchema.default ?? undefined;
      const field = this.#createField(name, propertySchema, value, schema.required?.includes(name));
      (propertySchema["x-advanced"] ? advanced : basic).push(field);
      this.#storeValue(name, value);
    }
    const open = Object.keys(this.getEditedValues()).some((name) => this.#isAdvanced(name));
    this.advanced = h(
      "details",
      { open },
      h("summary", null, `Advanced (${advanced.length})`),
      advanced,
    );
    const unknown = [...values.keys()].filter((name) => !this.properties.has(name));
    const onkeydown = (event) => {
      const isTyping = event.target.matches("input:not([type=checkbox])") && !event.isComposing;
      if (event.key === "Enter" && (isTyping || event.ctrlKey || event.metaKey)) onSubmit();
    };
    this.element = createCard(
      "Params",
      this.properties.size > 0 &&
        createButton("Reset", () => this.#resetValues(), {
          class: "subtle",
          "aria-label": "Reset params",
        }),
      unknown.length > 0 &&
        h(
          "p.notice",
          null,
          `These params do not exist in this version, so they are left out: ${unknown.join(", ")}`,
        ),
      this.properties.size === 0 && createMutedText("This operator has no params."),
      h("div.fields", { onkeydown }, basic, advanced.length > 0 && this.advanced),
      this.#errors,
      this.#columns,
    );
  }

  /** Return the params that a run would receive: an empty field takes its default. */
  getValues() {
    const entries = [...this.properties].map(([name, propertySchema]) => [
      name,
      this.#values.get(name) ?? propertySchema.default,
    ]);
    return Object.fromEntries(entries.filter(([, value]) => value != null));
  }

  /** Return the params that differ from their defaults. */
  getEditedValues() {
    const differsFromDefault = ([name, value]) =>
      toJson(value) !== toJson(this.properties.get(name).default);
    return Object.fromEntries(Object.entries(this.getValues()).filter(differsFromDefault));
  }

  setValue(name, value) {
    this.#storeValue(name, value ?? this.properties.get(name).default ?? undefined);
    this.onChange(name);
  }

  suggestColumns(columns) {
    if (toJson(columns) === this.#columns.dataset.columns) return;
    this.#columns.dataset.columns = toJson(columns);
    setChildren(
      this.#columns,
      columns?.map((value) => h("option", { value })),
    );
  }

  /** Show each validation error at its field, and errors without a field below the form. */
  showErrors(errors) {
    const getParamName = ({ pointer }) => pointer?.split("/")[1];
    for (const [name, { target, error }] of this.#fields) {
      const messages = errors
        .filter((paramError) => getParamName(paramError) === name)
        .map(({ pointer, message }) => {
          const item = pointer.split("/")[2];
          return /^\d+$/.test(item) ? `Item ${Number(item) + 1}: ${message}` : message;
        });
      if (error.textContent !== messages.join(" ")) setChildren(error, messages.join(" "));
      target.ariaInvalid = String(messages.length > 0);
      if (messages.length && this.#isAdvanced(name)) this.advanced.open = true;
    }
    setChildren(
      this.#errors,
      errors.filter((paramError) => !this.#fields.has(getParamName(paramError))).map(renderError),
    );
  }

  focusError() {
    const target = this.element.querySelector("[aria-invalid=true]");
    (target?.querySelector("input, button") ?? target)?.focus();
  }

  #isAdvanced(name) {
    return Boolean(this.properties.get(name)["x-advanced"]);
  }

  #storeValue(name, value) {
    this.#values.set(name, value);
    this.#fields.get(name).setValue(value);
  }

  #resetValues() {
    for (const [name, propertySchema] of this.properties)
      this.#storeValue(name, propertySchema.default ?? undefined);
    this.onChange();
  }

  #createField(name, propertySchema, initialValue, required) {
    const title = String(propertySchema.title ?? name);
    const handleChange = (value) => {
      this.#values.set(name, value);
      // Clear the stale error now: an engine can take seconds to validate the new value.
      setChildren(error);
      target.ariaInvalid = "false";
      this.onChange(name);
    };
    const namesColumn = /column/.test(name) && !/^output/.test(name);
    const decorateInput = (input) => namesColumn && input.setAttribute("list", this.#columns.id);
    const control = createControl(propertySchema, handleChange, {
      initialValue,
      title,
      required,
      decorateInput,
    });
    const [unit, description] = [propertySchema["x-unit"], propertySchema.description];
    let hint = propertySchema["x-hint"] && String(propertySchema["x-hint"]);
    if (
      hint?.length <= MAX_PLACEHOLDER_LENGTH &&
      control.input?.placeholder === "" &&
      propertySchema.default === undefined
    ) {
      [control.input.placeholder, hint] = [hint, undefined];
    }
    const help = h(
      "p.help",
      { id: createId() },
      description && String(description),
      " ",
      hint && h("em", null, hint),
    );
    const error = h("p.error", { id: createId(), role: "alert" });
    const caption = [
      title,
      unit && h("span.muted", null, ` (${unit})`),
      required && h("span.required", { "aria-hidden": "true" }, " *"),
    ];
    const key =
      title.toLowerCase().replaceAll(" ", "_") !== name.toLowerCase() &&
      h("code.key", { "aria-hidden": "true" }, name);
    const id = createId();
    const label = control.input
      ? h("label", { for: id }, caption)
      : h("span.label", { id }, caption);
    const element = h(
      "div.field",
      null,
      h("div.caption", null, control.inline && control.element, label, key),
      !control.inline && control.element,
      error,
      (description || hint) && help,
    );
    const target = control.input ?? control.element;
    if (control.input) Object.assign(target, { id, ariaRequired: String(Boolean(required)) });
    else Object.assign(target, { role: "group" }).setAttribute("aria-labelledby", id);
    if (control.range) control.range.ariaLabel = `${title} slider`;
    target.setAttribute("aria-describedby", `${error.id} ${help.id}`);
    this.#fields.set(name, { target, error, setValue: control.setValue });
    return element;
  }
}
