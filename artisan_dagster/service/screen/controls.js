// A control for each kind of param in the schema subset.
//
// A control is {element, input, setValue(value)}. It calls `onChange(value)` on each edit, with
// undefined for "no value". A group of inputs has no `input`.

import { createButton, setChildren, h } from "./elements.js";
import { isNumber, parseNumber, toJson } from "./numbers.js";

const formatValue = (value) => (typeof value === "string" ? value : (toJson(value) ?? ""));

export const getChoices = (schema) => ("const" in schema ? [schema.const] : schema.enum);

function createSelect(schema, onChange, choices) {
  let values;
  const input = h("select", { onchange: () => onChange(values[input.selectedIndex]) });
  const setValue = (value) => {
    const unset = schema.default === undefined ? [undefined] : [];
    values = [...new Set([...unset, ...choices, value])];
    const formatLabel = (choice) =>
      choice === undefined ? "Not set" : formatValue(choice).trim() || toJson(choice);
    setChildren(
      input,
      values.map((choice) => h("option", { selected: choice === value }, formatLabel(choice))),
    );
  };
  return { element: input, input, setValue };
}

function createCheckbox(onChange) {
  const input = h("input", { type: "checkbox", onchange: () => onChange(input.checked) });
  return {
    element: input,
    input,
    inline: true,
    setValue: (value) => (input.checked = value === true),
  };
}

function createTextInput(schema, onChange, initialValue) {
  // An <input> would silently strip line breaks.
  const isMultiline = schema["x-widget"] === "textarea" || /[\r\n]/.test(formatValue(initialValue));
  const input = h(isMultiline ? "textarea" : "input", {
    rows: isMultiline && 4,
    spellcheck: "false",
    autocomplete: "off",
    oninput: () => onChange(input.value || (schema.default === undefined ? undefined : "")),
  });
  return { element: input, input, setValue: (value) => (input.value = formatValue(value)) };
}

function createSlider(schema, onChange) {
  const low = Number(schema.minimum ?? schema.exclusiveMinimum);
  const high = Number(schema.maximum ?? schema.exclusiveMaximum);
  if (schema["x-widget"] !== "slider" || !(low < high)) return undefined;
  const defaultStep =
    schema.type === "integer" ? 1 : 10 ** Math.floor(Math.log10((high - low) / 100));
  const step = Number(Number(schema.multipleOf ?? defaultStep).toPrecision(12));
  const stepsToValue = (steps) => Number((steps * step).toPrecision(15));
  const [from, to] = [low / step, high / step].map((steps) => Number(steps.toPrecision(12)));
  const range = h("input", {
    type: "range",
    step,
    min: stepsToValue("minimum" in schema ? Math.ceil(from) : Math.floor(from) + 1),
    max: stepsToValue("maximum" in schema ? Math.floor(to) : Math.ceil(to) - 1),
    oninput: () => onChange(range.valueAsNumber),
  });
  return range;
}

function createNumberInput(schema, onChange) {
  const syncSlider = (value) =>
    range && (range.value = isNumber(value) ? value : (schema.default ?? range.min));
  const input = h("input.number", {
    inputmode: schema.minimum >= 0 && (schema.type === "integer" ? "numeric" : "decimal"),
    autocomplete: "off",
    placeholder: formatValue(schema.default),
    oninput: () => {
      const value = input.value.trim() ? parseNumber(input.value) : undefined;
      syncSlider(value);
      onChange(value);
    },
  });
  const range = createSlider(schema, (value) =>
    onChange(parseNumber((input.value = String(value)))),
  );
  const setValue = (value) => {
    input.value = formatValue(value);
    syncSlider(value);
  };
  return { element: h("div.number-field", null, range, input), input, range, setValue };
}

function createChecklist(choices, onChange) {
  const element = h("div.choices");
  const setValue = (value) => {
    let selected = Array.isArray(value) ? value : [];
    const createOption = (choice) => {
      const onchange = ({ target }) =>
        onChange(
          (selected = target.checked
            ? [...selected, choice]
            : selected.filter((item) => item !== choice)),
        );
      const input = h("input", { type: "checkbox", checked: selected.includes(choice), onchange });
      return h("label.check", null, input, formatValue(choice));
    };
    setChildren(element, [...new Set([...choices, ...selected])].map(createOption));
  };
  return { element, setValue };
}

function createList(schema, onChange, title, decorateInput) {
  let items = [];
  const element = h("div.items");
  const emitChange = () => onChange(items.filter((item) => item !== undefined));
  const addButton = createButton(
    "Add",
    () =>
      renderItems([...items, undefined])
        .at(-1)
        .focus(),
    { "aria-label": `Add to ${title}` },
  );
  const renderItems = (values) => {
    items = [...values];
    const rows = items.map((value, index) => {
      const onEdit = (value) => {
        items[index] = value;
        emitChange();
      };
      const removeItem = () => {
        renderItems(items.toSpliced(index, 1));
        emitChange();
        addButton.focus();
      };
      const control = createControl({ ...schema.items, default: undefined }, onEdit, {
        initialValue: value,
        decorateInput,
      });
      control.setValue(value);
      control.input.ariaLabel = `${title}, item ${index + 1}`;
      if (control.range) control.range.ariaLabel = `${control.input.ariaLabel} slider`;
      const attributes = {
        class: "subtle",
        "aria-label": `Remove item ${index + 1} from ${title}`,
      };
      return [
        h("div.item", null, control.element, createButton("Remove", removeItem, attributes)),
        control.input,
      ];
    });
    setChildren(
      element,
      rows.map(([row]) => row),
      addButton,
    );
    return rows.map(([, input]) => input);
  };
  return { element, setValue: (value) => renderItems(value === undefined ? [] : [value].flat()) };
}

/** Create the control for `schema`. `decorateInput` receives each single-line text input. */
export function createControl(schema, onChange, { initialValue, title, required, decorateInput }) {
  if (getChoices(schema)) return createSelect(schema, onChange, getChoices(schema));
  if (schema.type === "array") {
    const keepEmpty = required || schema.default !== undefined;
    const emitChange = (items) => onChange(items.length || keepEmpty ? items : undefined);
    const choices = getChoices(schema.items);
    return choices
      ? createChecklist(choices, emitChange)
      : createList(schema, emitChange, title, decorateInput);
  }
  if (schema.type === "boolean") {
    return schema.default === undefined
      ? createSelect(schema, onChange, [true, false])
      : createCheckbox(onChange);
  }
  if (schema.type !== "string") return createNumberInput(schema, onChange);
  const control = createTextInput(schema, onChange, initialValue);
  if (control.input.localName === "input") decorateInput(control.input);
  return control;
}
