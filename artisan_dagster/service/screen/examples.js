// Renders one example row of a preview: its text, its changes and the reason.

import { renderDiff } from "./diff.js";
import { createBadge, h, renderRowText } from "./elements.js";
import { formatNumber, isNumber } from "./numbers.js";

const renderPairs = (entries) =>
  h(
    "dl.pairs",
    null,
    entries.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]),
  );

function renderStatistic({
  statistic_name: name,
  statistic_value: value,
  statistic_text: text,
  threshold,
}) {
  const limit = isNumber(threshold?.value) ? Number(threshold.value) : NaN;
  const hasComparison = value !== null && !Number.isNaN(limit);
  const parts = [
    value !== null && formatNumber(value, limit),
    hasComparison && `${threshold.comparator ?? "against"} ${formatNumber(limit, limit)}`,
    text,
  ].filter(Boolean);
  return parts.length > 0 && h("code", null, `${name}: ${parts.join(" ")}`);
}

function renderComparison(left, right, titles) {
  const renderSide = (text, index) => h("div", null, h("h3", null, titles[index]), text);
  return h("div.comparison", null, renderDiff(left, right).map(renderSide));
}

function renderChanges({ before, after }) {
  return Object.entries(after).map(([name, value]) =>
    Object.hasOwn(before, name)
      ? renderComparison(before[name], value, [`${name}, before`, `${name}, after`])
      : renderPairs([[`New: ${name}`, renderRowText(value)]]),
  );
}

export function renderExample(category, row) {
  const rewritten = Object.keys(row.after).some((name) => Object.hasOwn(row.before, name));
  const hasRelatedDrop = category === "dropped" && row.related_excerpt !== null;
  const columns = Object.entries(category === "added" ? row.after : row.before);
  const reasonParts = [
    row.split && createBadge(row.split, "success"),
    row.reason_code && createBadge(row.reason_code),
    row.reason && h("span", null, row.reason),
    renderStatistic(row),
  ];
  const allColumns = [
    ...columns.map(([name, value]) => [name, renderRowText(value)]),
    ["Row key", h("code", null, row.row_key)],
  ];
  return h(
    "li.example",
    null,
    reasonParts.some(Boolean) && h("div.reasons", null, reasonParts),
    hasRelatedDrop
      ? renderComparison(row.excerpt, row.related_excerpt, ["This row", "The related row"])
      : !rewritten && renderRowText(row.excerpt),
    category !== "added" && renderChanges(row),
    !hasRelatedDrop &&
      row.related_excerpt !== null &&
      renderPairs([["Related row", renderRowText(row.related_excerpt)]]),
    h("details", null, h("summary", null, "All columns"), renderPairs(allColumns)),
  );
}
