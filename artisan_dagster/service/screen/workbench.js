// One operator's page. It propagates each change of input or params to the dependent panels.

import { callApi, LatestTaskRunner, getOperatorPath } from "./api.js";
import { h } from "./elements.js";
import { ParamsForm } from "./form.js";
import { PreviewPanel } from "./preview.js";
import { RecipeStep } from "./recipe.js";
import { ThresholdPanel } from "./thresholds.js";

const DEBOUNCE_MS = 250;

export class Workbench {
  #validationTask = new LatestTaskRunner();
  #timer;

  /** `onEdit(params)` is called on each edit, and `onIdle(params)` after the debounce delay. */
  constructor(manifest, inputs, initialParams, { onEdit, onIdle }) {
    Object.assign(this, { manifest, inputs, onEdit, onIdle });
    inputs.applySampleLimits(Boolean(manifest.resources.endpoint_role));
    this.form = new ParamsForm(manifest.params_schema, initialParams ?? {}, {
      onChange: (name) => this.handleChange(name),
      onSubmit: () => this.preview.start(),
    });
    this.preview = new PreviewPanel(manifest, inputs, (errors) => {
      this.#applyValidation(errors);
      this.form.focusError();
    });
    this.thresholds = manifest.thresholds.length
      ? new ThresholdPanel(manifest, (name, value) => this.form.setValue(name, value))
      : undefined;
    this.recipe = new RecipeStep(manifest);
    this.element = h(
      "div.workbench",
      null,
      h("div.column", null, inputs.element, this.form.element),
      h("div.column.results", null, this.thresholds?.element, this.preview.element),
      this.recipe.element,
    );
    this.handleChange(undefined, 0);
  }

  handleChange(param, delay = DEBOUNCE_MS) {
    const [params, sample] = [this.form.getValues(), this.inputs.getSampleRequest()];
    this.form.suggestColumns(this.inputs.columns);
    this.recipe.showParams(params);
    this.preview.update(params, sample);
    this.thresholds?.update(params, sample, param);
    this.onEdit(this.form.getEditedValues());
    this.#validationTask.abort();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#validateParams(params), delay);
  }

  close() {
    clearTimeout(this.#timer);
    this.#validationTask.abort();
    this.preview.close();
    this.thresholds?.close();
  }

  #validateParams(params) {
    this.onIdle(this.form.getEditedValues());
    const [path, body] = [
      `${getOperatorPath(this.manifest)}/validate`,
      { params, columns: this.inputs.columns },
    ];
    this.#validationTask.run(
      async (signal) => this.#applyValidation((await callApi(path, { body, signal })).errors),
      (error) => {
        this.#applyValidation([]); // The request failed, so the params may still be valid.
        this.form.showErrors([error]);
      },
    );
  }

  #applyValidation(errors) {
    this.form.showErrors(errors);
    this.recipe.valid = errors.length === 0;
    this.thresholds?.setValidity(errors.length === 0);
  }
}
