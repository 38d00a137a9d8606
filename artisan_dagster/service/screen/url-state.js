// Reads and writes the screen's state in the URL query, in the format of the links from Dagster.

import { parseJson, toJson } from "./numbers.js";

const MAX_PARAMS_LENGTH = 4000;

export function readUrlState() {
  const state = Object.fromEntries(new URLSearchParams(location.search));
  if (state.params === undefined) return state;
  try {
    const params = parseJson(state.params);
    if (Object.getPrototypeOf(params) === Object.prototype) return { ...state, params };
  } catch {
    // Falls through to the warning below.
  }
  const warning = "The link's params are not a JSON object, so the defaults are shown.";
  return { ...state, params: undefined, warning };
}

export function buildUrl({ params, ...state }) {
  const text = encodeURIComponent(toJson(params ?? {}));
  const includeParams = Object.keys(params ?? {}).length && text.length <= MAX_PARAMS_LENGTH;
  const query = Object.entries({ ...state, params: includeParams && toJson(params) });
  return `./?${new URLSearchParams(query.filter(([, value]) => value))}`.replace(/\?$/, "");
}

/** Return a listener that handles a plain click, and leaves modified clicks to the browser. */
export const interceptClick = (navigate) => (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  navigate(event);
};
