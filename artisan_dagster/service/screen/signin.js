// Reads the key that `artisan serve` prints, from the URL fragment or from the sign-in form.

import { storeKey } from "./api.js";
import { h, createLabelledField, createMutedText, renderError } from "./elements.js";

const extractKey = (text) => /^(?:.*#key=)?([!-~]+)$/.exec(text.trim())?.[1];

/** Store the key from the fragment, which browsers never send, and remove it from the URL. */
export function takeKeyFromUrl() {
  const key = location.hash.startsWith("#key=") && extractKey(location.hash);
  if (key) {
    storeKey(key);
    history.replaceState(null, "", location.pathname + location.search);
  }
  return Boolean(key);
}

export function createSignInForm(keyRejected) {
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    storeKey(extractKey(input.value));
    location.reload();
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", null, "Sign in"),
    createMutedText(
      "Open the link that ",
      h("code", null, "artisan serve"),
      " printed, or paste it here.",
    ),
    keyRejected &&
      renderError({
        message: "The server rejected the key. It generates a new one at each start.",
      }),
    createLabelledField("Link or key", input),
    h("button.primary", null, "Sign in"),
  );
}
