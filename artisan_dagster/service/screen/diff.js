// Renders a word-level diff of two texts, and makes changed whitespace visible.

import { h, renderRowText } from "./elements.js";

const EXCERPT_CHARACTERS = 300;
const TOKEN = /[\p{L}\p{N}]+|./gsu;
const INVISIBLE = /([\p{Z}\p{C}\p{M}\p{Default_Ignorable_Code_Point}])/u;
const GLYPHS = { " ": "·", "\t": "→", "\n": "↵\n" };

/** Split `text` into tokens. A truncated excerpt has a `tail`: "…" and a possibly partial word. */
function tokenizeText(text) {
  const tokens = text.match(TOKEN) ?? [];
  const isTruncated = text.endsWith("…") && text.length >= EXCERPT_CHARACTERS;
  const tail = isTruncated ? tokens.splice(-1).join("") : "";
  const partial = isTruncated && tokens.at(-1).length < 40 ? tokens.pop() : "";
  return { tokens, tail: partial + tail, differs: tokens.map(() => false) };
}

/** Flag the tokens outside a longest common subsequence. */
function markDifferences(before, after) {
  const [a, b] = [before.tokens, after.tokens];
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      // Weight by length, so that matching a word beats matching the spaces around it.
      const paired = a[i] === b[j] ? common[i + 1][j + 1] + a[i].length : 0;
      common[i][j] = Math.max(paired, common[i + 1][j], common[i][j + 1]);
    }
  }
  let [i, j] = [0, 0];
  while (i < a.length && j < b.length) {
    if (a[i] === b[j]) [i, j] = [i + 1, j + 1];
    else if (common[i + 1][j] >= common[i][j + 1]) before.differs[i++] = true;
    else after.differs[j++] = true;
  }
  // Tokens past the end of the other, truncated excerpt cannot be compared, so are not marked.
  if (!after.tail) before.differs.fill(true, i);
  if (!before.tail) after.differs.fill(true, j);
}

function revealInvisible(text) {
  return text.split(INVISIBLE).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part in GLYPHS) return GLYPHS[part];
    const code = part.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    return h("span.code-point", null, `U+${code}`);
  });
}

function renderTokens({ tokens, differs, tail }, tag) {
  const runs = [];
  tokens.forEach((token, index) => {
    if (differs[index] === runs.at(-1)?.differs) runs.at(-1).text += token;
    else runs.push({ differs: differs[index], text: token });
  });
  const parts = runs.map((run) =>
    run.differs ? h(tag, null, revealInvisible(run.text)) : run.text,
  );
  return h("p.text", { dir: "auto" }, parts, tail);
}

/** Return an element for `before` and one for `after`. Either text may be null. */
export function renderDiff(before, after) {
  const [oldTokens, newTokens] = [tokenizeText(before ?? ""), tokenizeText(after ?? "")];
  markDifferences(oldTokens, newTokens);
  return [
    before ? renderTokens(oldTokens, "del") : renderRowText(before),
    after ? renderTokens(newTokens, "ins") : renderRowText(after),
  ];
}
