// Renders an operator's report, which is arbitrary JSON: records as tables, objects as lists.

import { h, createMutedText, createTable } from "./elements.js";
import { formatNumber } from "./numbers.js";

const MAX_ITEMS = 200;

const isScalar = (value) => value === null || typeof value !== "object";
const isRecord = (value) =>
  !isScalar(value) && !Array.isArray(value) && Object.values(value).every(isScalar);

export function renderReport(value) {
  if (typeof value === "number") return formatNumber(value);
  if (isScalar(value)) return h("bdi", null, String(value));
  const entries = Object.entries(value).slice(0, MAX_ITEMS);
  const omittedCount = Object.keys(value).length - entries.length;
  if (!entries.length) return h("span.muted", null, "none");
  const items = entries.map(([, item]) => item);
  let element;
  if (Array.isArray(value) && items.every(isRecord)) {
    const names = [...new Set(items.flatMap(Object.keys))];
    const renderCells = (item) =>
      names.map((name) => Object.hasOwn(item, name) && renderReport(item[name]));
    element = createTable(names, items.map(renderCells));
  } else if (Array.isArray(value))
    element = h(
      "ol",
      null,
      items.map((item) => h("li", null, renderReport(item))),
    );
  else {
    const renderPair = ([name, item]) => {
      const kind = isScalar(item) || !Object.keys(item).length ? "flat" : "nested";
      return h(`div.${kind}`, null, h("dt", null, name), h("dd", null, renderReport(item)));
    };
    element = h("dl.report", null, entries.map(renderPair));
  }
  return [element, omittedCount > 0 && createMutedText(`And ${formatNumber(omittedCount)} more.`)];
}
