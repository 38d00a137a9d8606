// A histogram's axis: maps values to positions from 0 to 1, and computes bins and ticks.

import { roundFloatNoise } from "./numbers.js";

const BIN_COUNT = 40;
const MARGIN = 0.02;
const MAX_MAGNITUDE = 1e300;

const generateArray = (count, createItem) =>
  Array.from({ length: count }, (_, index) => createItem(index));
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Return the value near `size` that is 1, 2 or 5 times a power of ten. */
export function roundStep(size) {
  const power = Number(`1e${Math.floor(Math.log10(size))}`);
  return roundFloatNoise(power * ([1, 2, 5].find((factor) => size / power <= factor * 1.5) ?? 10));
}

/** Sort `values`, omitting nulls and infinities, which the server sends as the largest float. */
export const sortPlottable = (values) =>
  values.filter((value) => value !== null && Math.abs(value) < MAX_MAGNITUDE).sort((a, b) => a - b);

/** Return whether a linear axis would put 75% of the values in its first fifth. */
export const isLongTailed = (sorted) =>
  sorted.at(-1) - sorted[0] > 5 * (sorted[Math.floor(0.75 * (sorted.length - 1))] - sorted[0]) &&
  new Set(sorted).size > 5;

export class Axis {
  /** With `isInteger`, each integer n occupies the interval from n - 0.5 to n + 0.5. */
  constructor(sorted, { isInteger, isLog }) {
    let [low, high] = [sorted[0] ?? 0, sorted.at(-1) ?? 1];
    if (high - low <= Math.abs(high) * 1e-12 && !isInteger) {
      const padding = Math.abs(high) / 2 || 1;
      [low, high] = [low && low - padding, high + padding];
    }
    if (isInteger) {
      const padding = high - low < 8 ? 2 : 0;
      [low, high] = [
        (low < 0 ? low - padding : Math.max(low - padding, 0)) - 0.5,
        high + padding + 0.5,
      ];
    }
    // asinh is logarithmic but linear near zero, so it accepts zero and negative values.
    const largest = Math.max(-low, high);
    const smallest = Math.min(largest, ...sorted.filter(Boolean).map(Math.abs));
    this.linearThreshold = Math.max(smallest / 2, largest * 1e-12, isInteger ? 1 : 0);
    this.transform = isLog ? (value) => Math.asinh(value / this.linearThreshold) : (value) => value;
    this.invert = isLog ? (value) => Math.sinh(value) * this.linearThreshold : (value) => value;
    const [from, to] = [this.transform(low), this.transform(high)];
    Object.assign(this, { low, high, isInteger, isLog });
    this.start = from - (to - from) * MARGIN;
    this.span = (to - from) * (1 + 2 * MARGIN);
  }

  getPosition(value) {
    return (this.transform(value) - this.start) / this.span;
  }

  getValueAt(position) {
    return this.invert(this.start + position * this.span);
  }

  /** Return the bin edges. On an integer axis, every edge is halfway between two integers. */
  getBinEdges() {
    const { low, high } = this;
    if (this.isInteger && !this.isLog) {
      const width = Math.ceil((high - low) / BIN_COUNT);
      return generateArray(Math.ceil((high - low) / width) + 1, (index) =>
        Math.min(low + index * width, high),
      );
    }
    const [from, to] = [this.getPosition(low), this.getPosition(high)];
    const edges = generateArray(BIN_COUNT + 1, (index) =>
      this.getValueAt(from + ((to - from) * index) / BIN_COUNT),
    );
    return this.isInteger ? [...new Set(edges.map((edge) => Math.round(edge + 0.5) - 0.5))] : edges;
  }

  getTicks() {
    const isInRange = (value) => this.getPosition(value) >= 0 && this.getPosition(value) <= 1;
    const step = Math.max(roundStep((this.high - this.low) / 6), this.isInteger ? 1 : 0);
    const first = Math.floor(this.low / step);
    const linearTicks = generateArray(
      12,
      (index) => roundFloatNoise((first + index) * step) + 0,
    ).filter(isInRange);
    if (!this.isLog) return linearTicks;
    const powers = generateArray(
      15,
      (index) => Math.floor(Math.log10(this.linearThreshold)) + index,
    );
    const getMultiples = (factor) =>
      powers.flatMap((power) => [1, -1].map((sign) => sign * Number(`${factor}e${power}`)));
    const spaced = [];
    const logTicks = [0, ...getMultiples(1), ...getMultiples(3)].filter(isInRange);
    for (const value of logTicks.length < 3 ? linearTicks : logTicks) {
      const isFarEnough = (other) =>
        Math.abs(this.getPosition(other) - this.getPosition(value)) > 0.1;
      if (spaced.every(isFarEnough)) spaced.push(value);
    }
    return spaced;
  }
}
