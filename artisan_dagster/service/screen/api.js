// The HTTP client. A call whose signal was aborted always throws, so no stale response is used.

import { parseJson, toJson } from "./numbers.js";

const STORAGE_KEY = "artisan-key";

// Cookies are shared by all ports of a host. Local storage is scoped to this port.
export const storeKey = (key) => localStorage.setItem(STORAGE_KEY, key);
export const hasKey = () => localStorage.getItem(STORAGE_KEY) !== null;

export class ApiError extends Error {
  constructor({ code, message, details }) {
    super(message);
    Object.assign(this, { code, details });
  }
}

/** GET `path`, or POST `body` to it. */
export async function callApi(path, { body, signal } = {}) {
  const key = localStorage.getItem(STORAGE_KEY);
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const request = { method: body ? "POST" : "GET", headers, body: toJson(body), signal };
  let response, result;
  try {
    response = await fetch(`api/v1${path}`, request);
    result = parseJson(await response.text());
  } catch {
    throw new ApiError({
      message: response
        ? `The server's response (HTTP ${response.status}) cannot be read. See its terminal.`
        : "The server does not respond. Is `artisan serve` still running?",
    });
  }
  signal?.throwIfAborted();
  if (response.status === 401 && key === localStorage.getItem(STORAGE_KEY)) {
    localStorage.removeItem(STORAGE_KEY);
    dispatchEvent(new Event("signed-out"));
  }
  if (!response.ok) throw new ApiError(result);
  return result;
}

export const getOperatorPath = ({ name, version }) =>
  `/operators/${encodeURIComponent(name)}/${encodeURIComponent(version)}`;

/** Runs one task at a time: starting a task aborts the previous one and ignores its errors. */
export class LatestTaskRunner {
  #controller;

  abort() {
    this.#controller?.abort();
  }

  async run(task, onError) {
    this.abort();
    const { signal } = (this.#controller = new AbortController());
    try {
      await task(signal);
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
  }
}

const pendingRequests = new Set();
let cancellations = Promise.resolve();

/** Start a preview or statistics and poll for the result. Aborting `signal` cancels it on the server. */
export async function fetchPreview(path, request, signal) {
  const pending = { key: path + toJson(request), signal };
  let preview;
  pendingRequests.add(pending);
  try {
    await cancellations;
    signal.throwIfAborted();
    // The first call is never aborted, because cancelling needs the id in its response.
    preview = await callApi(path, { body: { ...request, wait_seconds: 0.5 } });
    while (preview.status === "running") {
      preview = await callApi(`/operators/previews/${preview.preview_id}?wait_seconds=5`, {
        signal,
      });
    }
  } finally {
    pendingRequests.delete(pending);
    // Identical requests share one preview, so do not cancel it while another request awaits it.
    const isShared = [...pendingRequests].some(
      (other) => other.key === pending.key && !other.signal.aborted,
    );
    if (preview?.status === "running" && !isShared) {
      const cancel = callApi(`/operators/previews/${preview.preview_id}/cancel`, { body: {} });
      cancellations = Promise.allSettled([cancellations, cancel]);
    }
  }
  signal.throwIfAborted();
  if (preview.status === "failed") throw new ApiError(preview.error);
  return preview;
}
