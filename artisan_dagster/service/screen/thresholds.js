// The thresholds panel. The server returns each sampled row's statistics once; moving a cutoff
// only recounts them in the browser.

import { fetchPreview, LatestTaskRunner, getOperatorPath } from "./api.js";
import { Cutoff } from "./cutoff.js";
import {
  createButton,
  createCard,
  setChildren,
  h,
  createMutedText,
  renderError,
  renderRowText,
} from "./elements.js";
import { Histogram } from "./histogram.js";
import { formatNumber, formatPercent, toJson } from "./numbers.js";
import { describeSample } from "./sample.js";

const NEAREST_ROW_COUNT = 3;

export class ThresholdPanel {
  #fetchTask = new LatestTaskRunner();
  #status = h("div.status");
  #counts = h("div.counts", { role: "status" });
  #figures = h("div.figures");
  #nearest = h("div.nearest");
  #body = h("div.result", { hidden: true }, this.#counts, this.#figures, this.#nearest);
  #sampleLabel = h("span.muted");
  #cutoffs = [];
  #histograms = [];
  #valid = true;
  /** The key of the sample and non-threshold params: current, last requested and last rendered. */
  #currentKey = null;
  #requestedKey;
  #renderedKey;

  constructor(manifest, setParam) {
    Object.assign(this, { manifest, setParam });
    this.element = createCard("Thresholds", this.#sampleLabel, this.#status, this.#body);
    this.element.classList.add("thresholds");
  }

  update(params, sample, changedParam) {
    const isThresholdParam = (name) => this.manifest.thresholds.some(({ param }) => param === name);
    const otherParams = Object.entries(params).filter(([name]) => !isThresholdParam(name));
    const key = sample && toJson([sample, otherParams]);
    Object.assign(this, { params, sample });
    if (key !== this.#currentKey) this.close();
    this.#currentKey = key;
    this.selected = this.#cutoffs.find((cutoff) => cutoff.param === changedParam) ?? this.selected;
    if (!sample)
      setChildren(
        this.#status,
        createMutedText("Choose an input, or correct it, to see its histogram."),
      );
    else if (!this.#renderedKey && !this.#requestedKey && this.#valid)
      setChildren(this.#status, createMutedText("Checking the params…"));
    this.#render();
  }

  /** Record the server's validation result, and fetch the statistics if they are stale. */
  setValidity(valid) {
    this.#valid = valid;
    this.#render();
    if (!this.#currentKey || this.#requestedKey === this.#currentKey) return;
    if (this.#renderedKey === this.#currentKey) setChildren(this.#status);
    else if (!valid)
      setChildren(this.#status, createMutedText("The histogram needs valid params."));
    else if (!this.manifest.resources.endpoint_role) this.#fetchStatistics();
    else
      setChildren(
        this.#status,
        createMutedText("This calls a model for each sampled row."),
        createButton("Compute the statistics", () => this.#fetchStatistics()),
      );
  }

  close() {
    this.#fetchTask.abort();
    this.#requestedKey = undefined;
  }

  #fetchStatistics() {
    if (!this.#currentKey) return;
    const key = (this.#requestedKey = this.#currentKey);
    const request = { ...this.sample, params: this.params };
    setChildren(this.#status, h("p.muted.loading", null, "Computing the statistics…"));
    this.#fetchTask.run(
      async (signal) => {
        this.#buildHistograms(
          await fetchPreview(`${getOperatorPath(this.manifest)}/statistics`, request, signal),
        );
        this.#renderedKey = key;
        this.#render();
      },
      (error) => {
        this.#body.hidden = true;
        this.#renderedKey = undefined;
        setChildren(this.#sampleLabel);
        setChildren(
          this.#status,
          renderError(error),
          createButton("Try again", () => this.#fetchStatistics()),
        );
      },
    );
  }

  #buildHistograms(statistics) {
    const { thresholds } = statistics;
    const { properties } = this.manifest.params_schema;
    this.rows = thresholds[0].values;
    this.#cutoffs = thresholds.map(
      (threshold) => new Cutoff(threshold, properties[threshold.param]),
    );
    this.selected =
      this.#cutoffs.find((cutoff) => cutoff.param === this.selected?.param) ?? this.#cutoffs[0];
    const actions = {
      onMove: (cutoff, limit) => limit !== cutoff.limit && this.setParam(cutoff.param, limit),
      onSelect: (cutoff) => {
        this.selected = cutoff;
        this.#render();
      },
    };
    this.#histograms = [...new Set(thresholds.map(({ statistic }) => statistic))].map((name) => {
      const cutoffs = this.#cutoffs.filter((_, index) => thresholds[index].statistic === name);
      return new Histogram(
        thresholds.find(({ statistic }) => statistic === name),
        cutoffs,
        actions,
      );
    });
    setChildren(
      this.#figures,
      this.#histograms.map(({ element }) => element),
    );
    setChildren(this.#sampleLabel, describeSample(statistics.sample));
    setChildren(this.#status);
    this.#body.hidden = false;
  }

  #render() {
    if (!this.#renderedKey) return;
    const stale = this.#renderedKey !== this.#currentKey;
    this.#body.inert = this.#sampleLabel.hidden = stale;
    this.#body.classList.toggle("stale", stale);
    if (stale) return;
    for (const cutoff of this.#cutoffs) cutoff.readLimits(this.params);
    const dropped = this.rows.map((_, row) =>
      this.#cutoffs.some((cutoff) => cutoff.dropsValue(cutoff.values[row])),
    );
    const droppedCount = dropped.filter(Boolean).length;
    const renderCount = (category, rowCount) =>
      h(
        `p.count.${category}`,
        null,
        h("strong", null, formatNumber(rowCount)),
        ` ${category} `,
        h("span.muted", null, formatPercent(rowCount, dropped.length)),
      );
    setChildren(
      this.#counts,
      this.#valid
        ? [renderCount("kept", dropped.length - droppedCount), renderCount("dropped", droppedCount)]
        : h("p.error", null, "No counts, because a run would reject these params."),
    );
    for (const histogram of this.#histograms) histogram.render(dropped, this.selected);
    this.#renderNearestRows(this.selected, dropped);
  }

  #renderNearestRows(cutoff, dropped) {
    const rows = this.rows
      .map(({ excerpt }, row) => ({ excerpt, value: cutoff.values[row], isDropped: dropped[row] }))
      .filter(({ value }) => value !== null)
      .sort((first, second) =>
        cutoff.dropsBelow ? first.value - second.value : second.value - first.value,
      );
    const renderItem = ({ value, excerpt }) =>
      h(
        "li",
        { title: excerpt },
        h("span.value", null, formatNumber(value, cutoff.limit ?? NaN)),
        renderRowText(excerpt),
      );
    const renderSide = (category, title, sideRows) =>
      h(
        `div.side.${category}`,
        null,
        h("h3", null, title),
        sideRows.length
          ? h("ol", { "aria-label": title }, sideRows.slice(0, NEAREST_ROW_COUNT).map(renderItem))
          : createMutedText("None in this sample."),
      );
    const sides = [
      renderSide(
        "dropped",
        `Just dropped by ${cutoff.param}`,
        rows.filter(({ value }) => cutoff.dropsValue(value)).reverse(),
      ),
      renderSide(
        "kept",
        "Just kept",
        rows.filter(({ isDropped }) => !isDropped),
      ),
    ];
    setChildren(this.#nearest, cutoff.dropsBelow ? sides : sides.reverse());
  }
}
