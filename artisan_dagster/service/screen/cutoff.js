// One threshold on an axis: which values it drops, and which limits are valid for its param.

import { clamp, roundStep } from "./axis.js";
import { isNumber, roundFloatNoise } from "./numbers.js";

export class Cutoff {
  /** The param's value, or null if it has none. */
  limit = null;
  /** The value of the band's other param (`pair_param`), or null. */
  pairLimit = null;

  constructor(threshold, schema) {
    this.param = threshold.param;
    this.pairParam = threshold.pair_param;
    this.dropsBelow = threshold.drop_when === "below";
    this.values = threshold.values.map(({ value }) => value);
    this.schema = schema;
    this.isInteger = schema.type === "integer";
    this.stepSize = Number(schema.multipleOf ?? (this.isInteger ? 1 : 0));
  }

  readLimits(params) {
    const getNumber = (name) => (isNumber(params[name]) ? Number(params[name]) : null);
    [this.limit, this.pairLimit] = [getNumber(this.param), getNumber(this.pairParam)];
  }

  /** As in a run: a value at the limit is kept, a null is dropped, and a null limit drops nothing. */
  dropsValue(value) {
    if (this.limit === null) return false;
    return value === null || (this.dropsBelow ? value < this.limit : value > this.limit);
  }

  /** On an integer axis the line is drawn between two bars, on the dropped side of the limit. */
  #getLineOffset(axis) {
    return axis.isInteger ? (this.dropsBelow ? -0.5 : 0.5) : 0;
  }

  /** Return the line's position, which is outside 0 to 1 if the limit is outside the axis range. */
  getPosition(axis) {
    if (this.limit === null) return this.dropsBelow ? 0 : 1;
    return axis.getPosition(this.limit + this.#getLineOffset(axis));
  }

  /** Return a round step that covers about `fraction` of the axis at `position`. */
  #getStep(axis, position, fraction) {
    const size = roundStep(
      axis.getValueAt(position + fraction / 2) - axis.getValueAt(position - fraction / 2),
    );
    return this.stepSize ? Math.max(Math.round(size / this.stepSize), 1) * this.stepSize : size;
  }

  /** Return the limit nearest `value` that satisfies the schema and does not cross `pairLimit`. */
  #constrainLimit(value, step) {
    const { minimum, maximum, exclusiveMinimum, exclusiveMaximum, enum: choices } = this.schema;
    const range =
      Number(maximum ?? exclusiveMaximum ?? Infinity) -
      Number(minimum ?? exclusiveMinimum ?? -Infinity);
    const stepSize = this.stepSize || Math.min(step, range / 100);
    const countSteps = (bound) => roundFloatNoise(Number(bound) / stepSize);
    const roundInward = (bound, round) =>
      this.stepSize ? round(countSteps(bound)) * stepSize : Number(bound);
    const lowerBounds = [
      minimum != null && roundInward(minimum, Math.ceil),
      exclusiveMinimum != null && (Math.floor(countSteps(exclusiveMinimum)) + 1) * stepSize,
      !this.dropsBelow && this.pairLimit !== null && roundInward(this.pairLimit, Math.ceil),
    ];
    const upperBounds = [
      maximum != null && roundInward(maximum, Math.floor),
      exclusiveMaximum != null && (Math.ceil(countSteps(exclusiveMaximum)) - 1) * stepSize,
      this.dropsBelow && this.pairLimit !== null && roundInward(this.pairLimit, Math.floor),
    ];
    const low = Math.max(...lowerBounds.filter(isNumber));
    const high = Math.min(...upperBounds.filter(isNumber));
    const limit = clamp(roundFloatNoise(Math.round(value / step) * step), low, high) + 0;
    if (!choices) return limit === this.pairLimit ? limit : roundFloatNoise(limit);
    return choices.toSorted((a, b) => Math.abs(a - limit) - Math.abs(b - limit))[0];
  }

  /** Return the limit for a line at `position`, with a precision of `fraction` of the axis. */
  getLimitAt(axis, position, fraction) {
    const clamped = clamp(position, 0, 1);
    return this.#constrainLimit(
      axis.getValueAt(clamped) - this.#getLineOffset(axis),
      this.#getStep(axis, clamped, fraction),
    );
  }

  /** Return the limit one step up (+1) or down (-1). Without `fraction`, use the smallest step. */
  stepLimit(axis, direction, fraction) {
    const position = this.getPosition(axis);
    const movesIntoRange = position < 0 ? direction > 0 : position > 1 && direction < 0;
    const edge = this.getLimitAt(axis, position, 0.002);
    if (this.limit === null || (movesIntoRange && (edge - this.limit) * direction > 0)) return edge;
    if (this.schema.enum) {
      const candidates = this.schema.enum.filter((choice) => (choice - this.limit) * direction > 0);
      return candidates.length
        ? direction * Math.min(...candidates.map((choice) => choice * direction))
        : this.limit;
    }
    const step =
      (!fraction && this.stepSize) || this.#getStep(axis, clamp(position, 0, 1), fraction ?? 0.005);
    const steps = roundFloatNoise(this.limit / step);
    const next = direction > 0 ? Math.floor(steps) + 1 : Math.ceil(steps) - 1;
    const limit = this.#constrainLimit(next * step, step);
    return (limit - this.limit) * direction > 0 ? limit : this.limit;
  }
}
