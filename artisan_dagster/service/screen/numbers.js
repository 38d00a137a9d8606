// Parses and formats numbers. An integer above 2^53, such as a seed, stays exact as a BigInt.

const INTEGER = /^[+-]?\d+$/;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

/** Return `input` as a number, or else as text for the server to reject. */
export function parseNumber(input) {
  const text = input.trim();
  const value = Number(text);
  if (INTEGER.test(text) && !Number.isSafeInteger(value)) return BigInt(text);
  return DECIMAL.test(text) && Number.isFinite(value) ? value : text;
}

export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context ? parseNumber(context.source) : value,
  );

export const toJson = (value) =>
  JSON.stringify(value, (_, item) =>
    typeof item === "bigint" ? JSON.rawJSON(String(item)) : item,
  );

export const isNumber = (value) => typeof value === "number" || typeof value === "bigint";

/** Remove the rounding error that arithmetic leaves in a float's last digits. */
export const roundFloatNoise = (value) =>
  Number.isInteger(value) ? value : Number(value.toPrecision(15));

/** Round for display, keeping enough digits that `value` stays on its side of `limit`. */
export function formatNumber(value, limit = NaN) {
  if (Math.abs(value) === Number.MAX_VALUE) return value > 0 ? "∞" : "-∞";
  if (Number.isSafeInteger(value)) return value.toLocaleString("en");
  const getSide = (number) => Math.sign(number - limit) || 0;
  let digits =
    Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? Math.log10(Math.abs(value)) + 1 : 4;
  while (digits < 17 && getSide(Number(value.toPrecision(digits))) !== getSide(value)) digits++;
  const rounded = Number(value.toPrecision(digits));
  const isFixedNotation = Math.abs(rounded) >= 1e-5 && Math.abs(rounded) < 1e15;
  return isFixedNotation
    ? rounded.toLocaleString("en", { maximumSignificantDigits: 17 })
    : rounded.toExponential();
}

export const formatTick = (value) =>
  Math.abs(value) >= 1e4 && Math.abs(value) < 1e15
    ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 15 })
    : formatNumber(value, value);

export const formatCount = (count, noun) =>
  `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatPercent = (part, total) =>
  (total ? part / total : 0).toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });
