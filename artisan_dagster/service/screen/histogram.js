// The histogram of one statistic, with a line per cutoff that the pointer or keyboard can move.

import { Axis, clamp, isLongTailed, sortPlottable } from "./axis.js";
import { setChildren, h } from "./elements.js";
import { formatCount, formatNumber, formatTick } from "./numbers.js";

const DIRECTIONS = {
  ArrowRight: 1,
  ArrowUp: 1,
  PageUp: 1,
  ArrowLeft: -1,
  ArrowDown: -1,
  PageDown: -1,
};

const toCssPercent = (fraction) => `${100 * fraction}%`;

export class Histogram {
  #bars = h("div.bars", { role: "img" });
  #ticks = h("div.ticks", { "aria-hidden": "true" });
  #peak = h("span.peak", { "aria-hidden": "true" });
  #bins = [];
  #dropped = [];

  /** `onMove(cutoff, limit)` requests a new limit, and `onSelect(cutoff)` reports a selection. */
  constructor({ statistic, unit }, cutoffs, { onMove, onSelect }) {
    Object.assign(this, { statistic, cutoffs, onMove, onSelect, values: cutoffs[0].values });
    this.sorted = sortPlottable(this.values);
    this.isInteger =
      cutoffs.every((cutoff) => cutoff.isInteger) &&
      this.sorted.every((value) => Number.isInteger(value) && Math.abs(value) < 1e15);
    this.handles = new Map(cutoffs.map((cutoff, row) => [cutoff, this.#createHandle(cutoff, row)]));
    const parts = [...this.handles.values()];
    this.plot = h(
      "div.plot",
      { onpointerdown: (event) => this.#handlePointerDown(event) },
      parts.map(({ shade }) => shade),
      this.#peak,
      this.#bars,
      parts.map(({ line, thumb }) => [line, thumb]),
    );
    this.plot.style.setProperty("--rows", cutoffs.length);
    const logToggle = h("input", {
      type: "checkbox",
      checked: isLongTailed(this.sorted),
      onchange: () => this.#setScale(logToggle.checked),
    });
    const caption = h(
      "figcaption",
      null,
      h("span", null, h("strong", null, statistic), unit && h("span.muted", null, ` (${unit})`)),
      h("label.check", null, logToggle, "Log scale"),
    );
    this.element = h(
      "figure.histogram",
      null,
      this.plot,
      this.#ticks,
      caption,
      this.#renderNotes(),
    );
    this.#setScale(logToggle.checked);
  }

  /** Colour each bar by its share of dropped rows, and position the lines at the limits. */
  render(dropped, selected) {
    [this.#dropped, this.selected] = [dropped, selected];
    for (const { rows, droppedBar, bar, range } of this.#bins) {
      const count = rows.filter((row) => dropped[row]).length;
      droppedBar.style.height = toCssPercent(count / rows.length);
      bar.title = `${range}: ${formatCount(rows.length, "row")}, ${count} dropped`;
    }
    for (const [cutoff, { thumb, line, shade }] of this.handles) {
      const position = cutoff.getPosition(this.axis);
      const clamped = clamp(position, 0, 1);
      const value = cutoff.limit === null ? "no limit" : formatNumber(cutoff.limit, cutoff.limit);
      setChildren(
        thumb,
        position < -0.05 && "← ",
        `${cutoff.param} `,
        h("strong", null, value),
        position > 1.05 && " →",
      );
      thumb.style.left = line.style.left = toCssPercent(clamped);
      thumb.style.translate = toCssPercent(-clamped);
      shade.style[cutoff.dropsBelow ? "left" : "right"] = 0;
      shade.style.width = toCssPercent(cutoff.dropsBelow ? clamped : 1 - clamped);
      for (const part of [thumb, line]) part.classList.toggle("selected", cutoff === selected);
      line.classList.toggle("out-of-range", cutoff.limit === null || position !== clamped);
      const currentLimit = cutoff.limit ?? cutoff.getLimitAt(this.axis, clamped, 0.002);
      thumb.ariaValueNow = currentLimit;
      thumb.ariaValueMin = Math.min(currentLimit, cutoff.getLimitAt(this.axis, 0, 0.002));
      thumb.ariaValueMax = Math.max(currentLimit, cutoff.getLimitAt(this.axis, 1, 0.002));
      thumb.ariaValueText = `${value}, drops ${formatCount(cutoff.values.filter((rowValue) => cutoff.dropsValue(rowValue)).length, "row")}`;
    }
  }

  #renderNotes() {
    const missing = this.values.filter((value) => value === null).length;
    const infinite = this.values.length - missing - this.sorted.length;
    const constant = this.sorted.length > 0 && this.sorted[0] === this.sorted.at(-1);
    const notes = [
      constant && !infinite && `Every value in this sample is ${formatNumber(this.sorted[0])}.`,
      missing && `No value for ${formatCount(missing, "row")}, which any limit drops.`,
      infinite && `Counted but not drawn: ${formatCount(infinite, "infinite value")}.`,
    ].filter(Boolean);
    return notes.length > 0 && h("p.help", null, notes.join(" "));
  }

  #setScale(isLog) {
    const axis = (this.axis = new Axis(this.sorted, { isInteger: this.isInteger, isLog }));
    const edges = axis.getBinEdges();
    const rowsByBin = edges.slice(1).map(() => []);
    this.values.forEach((value, row) => {
      if (!sortPlottable([value]).length) return;
      rowsByBin[
        clamp(
          edges.findLastIndex((edge) => edge <= value),
          0,
          rowsByBin.length - 1,
        )
      ].push(row);
    });
    const peak = Math.max(...rowsByBin.map((rows) => rows.length));
    this.#bins = rowsByBin.flatMap((rows, index) => {
      if (!rows.length) return [];
      const droppedBar = h("div.dropped-bar");
      const bar = h("div.bar", null, droppedBar);
      const [from, to] = [edges[index], edges[index + 1]];
      bar.style.left = toCssPercent(axis.getPosition(from));
      bar.style.width = toCssPercent(axis.getPosition(to) - axis.getPosition(from));
      bar.style.height = toCssPercent(rows.length / peak);
      const ends = new Set(this.isInteger ? [from + 0.5, to - 0.5] : [from, to]);
      return [
        { rows, droppedBar, bar, range: [...ends].map((end) => formatNumber(end)).join(" to ") },
      ];
    });
    setChildren(
      this.#bars,
      this.#bins.map(({ bar }) => bar),
    );
    setChildren(this.#peak, peak > 0 && formatCount(peak, "row"));
    const [minimum, median, maximum] = [0, this.sorted.length >> 1, -1].map((index) =>
      this.sorted.at(index),
    );
    const summary = peak > 0 && [minimum, median, maximum].map((value) => formatNumber(value));
    this.#bars.ariaLabel = `Histogram of ${this.statistic}: ${summary ? `minimum, median and maximum are ${summary.join("; ")}` : "no values"}`;
    const createTick = (value) => {
      const label = h("span", null, formatTick(value));
      label.style.left = toCssPercent(axis.getPosition(value));
      return label;
    };
    setChildren(this.#ticks, axis.getTicks().map(createTick));
    this.render(this.#dropped, this.selected);
  }

  #createHandle(cutoff, row) {
    const thumb = h("div.thumb", {
      role: "slider",
      tabindex: 0,
      "aria-label": `Cutoff for ${cutoff.param}`,
      onfocus: () => this.onSelect(cutoff),
      onkeydown: (event) => this.#handleKeyDown(event, cutoff),
    });
    const line = h("div.cutoff");
    for (const part of [thumb, line]) part.style.setProperty("--row", row);
    return { thumb, line, shade: h("div.shade") };
  }

  #handleKeyDown(event, cutoff) {
    const { key } = event;
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (key in DIRECTIONS) {
      const stride = key.startsWith("Page") ? 0.1 : event.shiftKey ? 0.025 : undefined;
      this.onMove(cutoff, cutoff.stepLimit(this.axis, DIRECTIONS[key], stride));
    } else if (key === "Home" || key === "End") {
      this.onMove(cutoff, cutoff.getLimitAt(this.axis, key === "Home" ? 0 : 1, 0.002));
    } else if (key === "Delete" || key === "Backspace") this.onMove(cutoff, undefined);
    else return;
    event.preventDefault();
  }

  /** Drag a thumb or a line. A press elsewhere moves the nearest cutoff to the pointer. */
  #handlePointerDown(event) {
    if (event.button !== 0) return;
    event.preventDefault();
    const getPointerPosition = ({ clientX }) => {
      const { left, width } = this.plot.getBoundingClientRect();
      return (clientX - left) / width;
    };
    const getDrawnPosition = (cutoff) => clamp(cutoff.getPosition(this.axis), 0, 1);
    const containsTarget = (cutoff) =>
      Object.values(this.handles.get(cutoff)).some((part) => part.contains(event.target));
    const getDistance = (cutoff) =>
      Math.abs(
        getDrawnPosition(cutoff) + (cutoff.dropsBelow ? -1e-9 : 1e-9) - getPointerPosition(event),
      );
    const grabbed = this.cutoffs.find(containsTarget);
    const cutoff =
      grabbed ??
      this.cutoffs.toSorted((first, second) => getDistance(first) - getDistance(second))[0];
    const offset = grabbed ? getDrawnPosition(cutoff) - getPointerPosition(event) : 0;
    const moveCutoff = (pointerEvent) =>
      this.onMove(
        cutoff,
        cutoff.getLimitAt(
          this.axis,
          getPointerPosition(pointerEvent) + offset,
          1 / this.plot.clientWidth,
        ),
      );
    this.handles.get(cutoff).thumb.focus({ preventScroll: true });
    this.plot.setPointerCapture(event.pointerId);
    let dragging = false; // A click that only selects a cutoff must not round its limit.
    this.plot.onpointermove = (pointerEvent) => {
      dragging ||= Math.abs(pointerEvent.clientX - event.clientX) > 2;
      if (dragging) moveCutoff(pointerEvent);
    };
    this.plot.onlostpointercapture = () => (this.plot.onpointermove = null);
    if (!grabbed) moveCutoff(event);
  }
}
