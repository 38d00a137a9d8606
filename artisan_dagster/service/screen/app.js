// The entry point: signs in, and routes the URL state to a view.

import { buildUrl, interceptClick, readUrlState } from "./url-state.js";
import { loadAllowlistView } from "./allowlist.js";
import { callApi, hasKey, LatestTaskRunner, getOperatorPath } from "./api.js";
import { Catalog } from "./catalog.js";
import { createButton, setChildren, h, createMutedText, renderError } from "./elements.js";
import { renderOperatorHeading } from "./heading.js";
import { InputSelector } from "./inputs.js";
import { createSignInForm, takeKeyFromUrl } from "./signin.js";
import { Workbench } from "./workbench.js";

const [page, views, sessionLabel, operatorsLink, allowlistLink] = [
  "page",
  "views",
  "session",
  "to-operators",
  "to-allowlist",
].map((id) => document.getElementById(id));

class Screen {
  #viewTask = new LatestTaskRunner();
  #drafts = new Map();
  #detail = h("div.detail");
  #urlState = {};
  #workbench;

  constructor(session) {
    this.session = session;
    this.catalog = new Catalog((state) => this.navigate(state));
    this.inputs = new InputSelector(session, () => this.#workbench?.handleChange());
    this.operatorsView = h("div.operators", null, this.catalog.element, this.#detail);
    this.openAllowlist = interceptClick(() => this.navigate({ view: "allowlist" }));
    operatorsLink.addEventListener(
      "click",
      interceptClick(() => this.navigate(this.#urlState)),
    );
    allowlistLink.addEventListener("click", this.openAllowlist);
    addEventListener("popstate", () => this.showView(readUrlState()));
    addEventListener("signed-out", () => this.#closeView());
  }

  async navigate(state, focusSelector = "h1") {
    history.pushState(null, "", buildUrl(state));
    await this.showView(state);
    page.querySelector(focusSelector)?.focus();
  }

  #closeView() {
    this.#viewTask.abort();
    this.#workbench?.close();
    this.#workbench = undefined;
  }

  showView(state) {
    this.#closeView();
    const isAllowlist = state.view === "allowlist";
    allowlistLink.ariaCurrent = isAllowlist ? "page" : null;
    operatorsLink.ariaCurrent = isAllowlist ? null : "page";
    document.title = isAllowlist
      ? "Allowlist"
      : [state.operator, "Operators"].filter(Boolean).join(" · ");
    return this.#viewTask.run(
      async (signal) => {
        if (isAllowlist) setChildren(page, await loadAllowlistView(this.session, signal));
        else await this.#showOperator(state, signal);
      },
      (error) =>
        setChildren(
          page,
          renderFailure(error, () => this.showView(state)),
        ),
    );
  }

  async #showOperator(state, signal) {
    const { operator, version, provider } = state;
    this.#urlState = { operator, version, provider };
    this.inputs.loadInputs(state);
    this.#detail.inert = true;
    await this.catalog.loadOperators(signal);
    const entry = this.catalog.selectOperator(state);
    const runnable = entry?.state === "allowed";
    const manifest = runnable && (await callApi(getOperatorPath(entry), { signal })).manifest;
    this.#detail.inert = false;
    if (!this.operatorsView.isConnected) setChildren(page, this.operatorsView);
    this.catalog.scrollToSelected();
    if (!entry) return setChildren(this.#detail, this.#renderEmptyState(state));
    const heading = renderOperatorHeading(entry, manifest, this.catalog.getVersions(entry), {
      onVersion: (version) => this.navigate({ ...this.#urlState, version }, ".heading select"),
      onAllowlist: this.openAllowlist,
    });
    if (!runnable) return setChildren(this.#detail, heading);
    const draftKey = `${entry.name}@${entry.version}`;
    const initialParams = state.params ?? this.#drafts.get(draftKey);
    const operatorState = { operator, version: entry.version };
    this.#workbench = new Workbench(manifest, this.inputs, initialParams, {
      onEdit: (params) => this.#drafts.set(draftKey, params),
      onIdle: (params) =>
        history.replaceState(
          null,
          "",
          buildUrl({ ...operatorState, ...this.inputs.getUrlState(), params }),
        ),
    });
    const warning = state.warning && h("p.notice", null, state.warning);
    setChildren(this.#detail, heading, warning, this.#workbench.element);
  }

  #renderEmptyState({ operator, version }) {
    const ref = [operator, version].filter(Boolean).join("@");
    return h(
      "div.empty-state",
      null,
      h("h1", { tabindex: -1 }, "Choose an operator"),
      createMutedText(
        "Try it on a sample of your rows, set its thresholds, and copy it into a recipe.",
      ),
      operator && renderError({ message: `There is no operator ${ref}. Is its plugin allowed?` }),
    );
  }
}

const renderFailure = (error, retry) =>
  h("div.empty-state", null, renderError(error), createButton("Try again", retry));

function showSignIn(keyRejected) {
  views.hidden = true;
  setChildren(sessionLabel);
  setChildren(page, createSignInForm(keyRejected)).querySelector("input").focus();
  addEventListener("storage", () => hasKey() && location.reload()); // Another tab has signed in.
}

async function startApp() {
  addEventListener("hashchange", () => takeKeyFromUrl() && location.reload());
  addEventListener("signed-out", () => showSignIn(true));
  takeKeyFromUrl();
  if (!hasKey()) return showSignIn(false);
  try {
    const session = await callApi("/session");
    views.hidden = false;
    sessionLabel.title = session.store;
    setChildren(
      sessionLabel,
      session.role === "agent" ? "Agent" : session.user,
      " · ",
      session.store.split("/").slice(-2).join("/"),
    );
    new Screen(session).showView(readUrlState());
  } catch (error) {
    if (hasKey())
      setChildren(
        page,
        renderFailure(error, () => location.reload()),
      );
  }
}

startApp();
