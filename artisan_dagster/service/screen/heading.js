// Renders an operator's heading and, if it cannot run, the reason.

import {
  createBadge,
  h,
  createId,
  renderError,
  createStateBadge,
  getStateLabel,
} from "./elements.js";

function renderVersionSelector(entry, versions, onVersion) {
  if (versions.length < 2) return createBadge(`version ${entry.version}`);
  const getStateSuffix = (versionEntry) =>
    versionEntry.current
      ? " (current)"
      : versionEntry.state === "allowed"
        ? ""
        : ` (${getStateLabel(versionEntry.state)})`;
  const createOption = (versionEntry) =>
    h(
      "option",
      { value: versionEntry.version, selected: versionEntry === entry },
      versionEntry.version,
      getStateSuffix(versionEntry),
    );
  const id = createId();
  const onchange = (event) => onVersion(event.target.value);
  return [
    h("label", { for: id }, "Version"),
    h("select", { id, onchange }, versions.map(createOption)),
  ];
}

function renderUnavailableReason(entry, onAllowlist) {
  if (entry.state !== "not_allowed")
    return renderError({ message: entry.error ?? getStateLabel(entry.state) });
  return h(
    "p.notice",
    null,
    "This plugin is installed but not imported, so its operators are unknown. ",
    h("a", { href: "?view=allowlist", onclick: onAllowlist }, "Review it on the allowlist"),
  );
}

export function renderOperatorHeading(entry, manifest, versions, { onVersion, onAllowlist }) {
  const role = manifest?.resources?.endpoint_role;
  return h(
    "header.heading",
    null,
    h(
      "div.line",
      null,
      h("h1", { tabindex: -1 }, entry.name),
      renderVersionSelector(entry, versions, onVersion),
      entry.kind && createBadge(entry.kind),
      createBadge(entry.provider),
      manifest?.scope === "dataset" && createBadge("compares rows"),
      manifest?.deterministic === false && createBadge("not deterministic"),
      role && createBadge(`calls a ${role} model`, "warn"),
      createStateBadge(entry.state),
    ),
    entry.description && h("p.muted", null, entry.description),
    !manifest && renderUnavailableReason(entry, onAllowlist),
  );
}
