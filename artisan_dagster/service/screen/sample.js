// Describes the sample that a result was computed on.

import { formatCount, formatNumber } from "./numbers.js";

export function describeSample({ rows, total_rows: total, malformed_lines: malformed }) {
  const size =
    rows === total
      ? `All ${formatCount(rows, "row")}`
      : `A sample of ${formatNumber(rows)} in ${formatCount(total, "row")}`;
  return malformed ? `${size}; ${formatCount(malformed, "malformed line")} skipped` : size;
}
