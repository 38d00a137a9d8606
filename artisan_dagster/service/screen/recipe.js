// Formats an operator and its params as a recipe step, in YAML that 1.1 and 1.2 parse identically.

import { createButton, createCard, setChildren, h } from "./elements.js";
import { toJson } from "./numbers.js";

const KEYWORD = /^(y|n|yes|no|on|off|true|false|null)$/i;

// YAML rejects these characters or parses them as line breaks, and JSON does not escape them.
const UNPRINTABLE = /[\x7f-\xa0\u2028\u2029\ufeff\ufffe\uffff]/g;
const escapeCharacter = (character) =>
  `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

function formatYamlValue(value) {
  if (Array.isArray(value)) return `[${value.map(formatYamlValue).join(", ")}]`;
  if (typeof value === "number") return String(value).replace(/^(-?\d)e/, "$1.0e");
  return toJson(value).replace(UNPRINTABLE, escapeCharacter);
}

function formatRecipeStep({ name, version }, params) {
  const formatLine = ([key, value]) =>
    `    ${KEYWORD.test(key) ? formatYamlValue(key) : key}: ${formatYamlValue(value)}\n`;
  const lines = Object.entries(params).map(formatLine).join("");
  return `- operator: ${name}@${version}\n${lines && `  params:\n${lines}`}`;
}

export class RecipeStep {
  valid = true;
  #code = h("pre", { tabindex: 0 });
  #status = h("span.muted", { role: "status" });

  constructor(manifest) {
    this.manifest = manifest;
    const copyButton = createButton("Copy", () => this.#copyToClipboard(), {
      "aria-label": "Copy as a recipe step",
    });
    this.element = createCard("Recipe step", [this.#status, copyButton], this.#code);
  }

  showParams(params) {
    const text = formatRecipeStep(this.manifest, params);
    if (text === this.#code.textContent) return;
    setChildren(this.#code, text);
    setChildren(this.#status);
  }

  async #copyToClipboard() {
    try {
      await navigator.clipboard.writeText(this.#code.textContent);
      setChildren(this.#status, this.valid ? "Copied" : "Copied, but the params have errors");
    } catch {
      getSelection().selectAllChildren(this.#code);
      setChildren(this.#status, "Press Ctrl+C or ⌘C");
    }
  }
}
