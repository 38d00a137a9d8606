// The preview panel: runs an operator on the sample on request, and shows the rows by category.

import { fetchPreview, LatestTaskRunner, getOperatorPath, ApiError } from "./api.js";
import {
  createBadge,
  createButton,
  createCard,
  setChildren,
  h,
  createMutedText,
  createId,
  renderError,
} from "./elements.js";
import { renderExample } from "./examples.js";
import { formatNumber, toJson } from "./numbers.js";
import { renderReport } from "./report.js";
import { describeSample } from "./sample.js";

const CATEGORY_LABELS = {
  dropped: "Dropped",
  changed: "Changed",
  added: "Added",
  split_assigned: "Split",
  kept: "Kept",
};

function renderExamples(preview, category) {
  const [rows, total] = [preview.examples[category], preview.counts[`rows_${category}`]];
  const reasons = Object.entries(category === "dropped" ? preview.reasons : {});
  return [
    reasons.length > 1 &&
      h(
        "div.reasons",
        null,
        reasons.map(([code, count]) => createBadge(`${code}: ${formatNumber(count)}`)),
      ),
    rows.length
      ? h(
          "ol.examples",
          null,
          rows.map((row) => renderExample(category, row)),
        )
      : createMutedText("None in this sample."),
    rows.length < total && createMutedText(`These are ${rows.length} of ${formatNumber(total)}.`),
  ];
}

/** Create tabs from {name, label, renderContent()}. `onSelect` receives the selected name. */
function createTabs(pages, initialPage, onSelect) {
  const panel = h("div.panel", { role: "tabpanel", id: createId(), tabindex: 0 });
  const showTab = (selectedIndex) => {
    buttons.forEach((tab, index) =>
      Object.assign(tab, {
        ariaSelected: String(index === selectedIndex),
        tabIndex: index === selectedIndex ? 0 : -1,
      }),
    );
    panel.setAttribute("aria-labelledby", buttons[selectedIndex].id);
    setChildren(panel, pages[selectedIndex].renderContent()).scrollTop = 0;
  };
  const selectTab = (index) => {
    showTab(index);
    buttons[index].focus();
    onSelect(pages[index].name);
  };
  const buttons = pages.map(({ label }, index) => {
    const onkeydown = (event) => {
      const targetIndex = { ArrowRight: index + 1, ArrowLeft: index - 1, Home: 0, End: -1 }[
        event.key
      ];
      if (targetIndex === undefined) return;
      event.preventDefault();
      selectTab((targetIndex + pages.length) % pages.length);
    };
    return createButton(label, () => selectTab(index), {
      role: "tab",
      id: createId(),
      "aria-controls": panel.id,
      onkeydown,
    });
  });
  showTab(pages.indexOf(initialPage));
  return [h("div.tabs", { role: "tablist", "aria-label": "Outcomes" }, buttons), panel];
}

export class PreviewPanel {
  #previewTask = new LatestTaskRunner();
  #isRunning = false;
  #button = createButton(
    "Preview",
    () => (this.#isRunning ? this.#cancelPreview() : this.start()),
    {
      class: "primary",
    },
  );
  #status = h("div.status", { role: "status" });
  #result = h("div.result");
  #staleNotice = h(
    "p.notice",
    { hidden: true },
    "The input or params have changed since this preview.",
  );
  #request = null;
  #displayedRequest;
  #selectedTab;

  /** `onInvalid(errors)` receives the errors of params that the server rejects. */
  constructor(manifest, inputs, onInvalid) {
    Object.assign(this, { manifest, inputs, onInvalid });
    const costNote = manifest.resources.endpoint_role && " It calls a model for each row.";
    setChildren(
      this.#status,
      createMutedText("See what a run would do to the sample. No table is changed.", costNote),
    );
    this.element = createCard(
      "Preview",
      this.#button,
      this.#status,
      this.#staleNotice,
      this.#result,
    );
  }

  update(params, sample) {
    this.#request = sample && { ...sample, params };
    this.#markStale();
  }

  start() {
    let request;
    this.#setRunning(true);
    setChildren(this.#status, h("p.muted.loading", null, "Running on the sample…"));
    this.#previewTask.run(
      async (signal) => {
        await this.inputs.loaded;
        request = this.#request;
        if (!request) throw new ApiError({ message: "Choose an input, or correct it." });
        const preview = await fetchPreview(
          `${getOperatorPath(this.manifest)}/preview`,
          request,
          signal,
        );
        const caveat =
          preview.within_sample_only &&
          preview.sample.rows < preview.sample.total_rows &&
          " Rows are compared within the sample only, so results on the full table may differ.";
        this.#showResult(
          createMutedText(describeSample(preview.sample), ".", caveat),
          this.#renderTabs(preview),
          request,
        );
      },
      (error) => {
        const hasFieldErrors = error.details?.errors && error.code !== "request_invalid";
        this.#showResult(renderError(error));
        if (hasFieldErrors && toJson(request) === toJson(this.#request))
          this.onInvalid(error.details.errors);
      },
    );
  }

  close() {
    this.#previewTask.abort();
  }

  #cancelPreview() {
    this.close();
    this.#showResult(createMutedText("The preview was cancelled."));
  }

  #showResult(status, result, request) {
    this.#displayedRequest = toJson(request);
    setChildren(this.#status, status);
    setChildren(this.#result, result);
    this.#setRunning(false);
  }

  #setRunning(running) {
    this.#isRunning = running;
    setChildren(this.#button, running ? "Cancel" : "Preview").classList.toggle("primary", !running);
    this.#markStale();
  }

  #markStale() {
    const stale =
      Boolean(this.#displayedRequest) && this.#displayedRequest !== toJson(this.#request);
    this.#staleNotice.hidden = !stale || this.#isRunning;
    this.#result.classList.toggle("stale", stale || this.#isRunning);
  }

  #renderTabs(preview) {
    const pages = Object.entries(CATEGORY_LABELS)
      .map(([name, title]) => {
        const count = preview.counts[`rows_${name}`];
        const label = [title, " ", h(`span.tab-count.${name}`, null, formatNumber(count))];
        return { name, count, label, renderContent: () => renderExamples(preview, name) };
      })
      .filter(({ name, count }) => count || ["kept", "changed", "dropped"].includes(name));
    if (preview.report) {
      const page = {
        name: "report",
        count: 1,
        label: "Report",
        renderContent: () => renderReport(preview.report),
      };
      pages[this.manifest.kind === "report" ? "unshift" : "push"](page);
    }
    const nonEmpty = pages.filter(({ count }) => count);
    const preferredName = this.#selectedTab ?? (this.manifest.kind === "mapper" && "changed");
    const initialPage =
      nonEmpty.find(({ name }) => name === preferredName) ?? nonEmpty[0] ?? pages[0];
    return createTabs(pages, initialPage, (name) => (this.#selectedTab = name));
  }
}
