// The allowlist view: the installed plugins, their states, and the history of changes.

import { callApi } from "./api.js";
import {
  createBadge,
  createButton,
  createCard,
  setChildren,
  h,
  createLabelledField,
  createMutedText,
  createId,
  renderError,
  createStateBadge,
  createTable,
} from "./elements.js";

const getSubject = ({ distribution, distribution_version, entry_point }) => ({
  distribution,
  distribution_version,
  entry_point,
});
const formatPluginName = (plugin) =>
  `${plugin.entry_point} of ${plugin.distribution} ${plugin.distribution_version}`;

const ACTIONS = {
  allow: {
    verb: "Allow",
    path: "/operators/allowlist",
    effect:
      "Its code will be imported and run with your permissions. Another version must be allowed separately.",
  },
  revoke: {
    verb: "Revoke",
    path: "/operators/allowlist/revoke",
    effect: "New runs of its operators will be rejected immediately. No stored data is changed.",
  },
};

/** Include plugins that are allowed but not installed here: they would run once installed. */
function listPlugins({ entry_points: installed, history }) {
  const latest = new Map(history.toReversed().map((record) => [formatPluginName(record), record]));
  for (const plugin of installed) latest.delete(formatPluginName(plugin));
  const absent = [...latest.values()].filter(({ action }) => action === "allow");
  return [
    ...installed,
    ...absent.map((record) => ({
      ...getSubject(record),
      allowed: true,
      state: "not_installed",
      operators: [],
    })),
  ];
}

/** Prompt for the reason and record the decision. `onDone` receives the new allowlist. */
function createDecisionDialog(plugin, { verb, path, effect }, session, onDone) {
  const feedback = h("div", { id: createId() });
  const reason = h("input", {
    maxlength: 2000,
    autocomplete: "off",
    "aria-required": "true",
    "aria-describedby": feedback.id,
  });
  const submit = h("button.primary", null, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (submit.ariaDisabled === "true") return;
    submit.ariaDisabled = "true";
    setChildren(feedback, h("p.muted.loading", null, "Recording the decision…"));
    try {
      const allowlist = await callApi(path, {
        body: { ...getSubject(plugin), reason: reason.value },
      });
      dialog.close();
      onDone(allowlist);
    } catch (error) {
      submit.ariaDisabled = "false";
      reason.ariaInvalid = String(error.code === "reason_required");
      setChildren(feedback, renderError(error));
      reason.focus();
    }
  };
  const title = h("h2", { id: createId() }, `${verb} ${formatPluginName(plugin)}?`);
  const form = h(
    "form",
    { onsubmit },
    title,
    h("p", null, effect),
    createLabelledField("Reason", reason),
    h("p.help", null, `Required. It is kept in the history, under the name ${session.user}.`),
    feedback,
    h(
      "div.actions",
      null,
      createButton("Cancel", () => dialog.close()),
      submit,
    ),
  );
  const dialog = h("dialog", { "aria-labelledby": title.id, onclose: () => dialog.remove() }, form);
  return dialog;
}

const renderDistribution = (plugin) => [
  h("strong", null, plugin.distribution),
  ` ${plugin.distribution_version}`,
];

function renderHistoryRow(record) {
  const timestamp = new Date(record.created_at).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "medium",
  });
  return [
    h("time", { datetime: record.created_at }, timestamp),
    record.action === "allow"
      ? createBadge("Allowed", "success")
      : createBadge("Revoked", "danger"),
    [renderDistribution(record), createMutedText(record.entry_point)],
    record.changed_by,
    h("bdi", null, record.reason),
  ];
}

export async function loadAllowlistView(session, signal) {
  const [plugins, decisions] = [h("div"), h("div")];
  const isAgent = session.role === "agent";
  const renderAllowlist = (allowlist, focusedName) => {
    let toFocus;
    const renderPluginRow = (plugin) => {
      const action = ACTIONS[plugin.allowed ? "revoke" : "allow"];
      const onDone = (updated) => renderAllowlist(updated, formatPluginName(plugin));
      const openDialog = () =>
        view.appendChild(createDecisionDialog(plugin, action, session, onDone)).showModal();
      const actionButton = createButton(action.verb, openDialog, {
        disabled: isAgent,
        "aria-label": `${action.verb} ${formatPluginName(plugin)}`,
      });
      if (formatPluginName(plugin) === focusedName) toFocus = actionButton;
      return [
        [renderDistribution(plugin), plugin.summary && createMutedText(plugin.summary)],
        [plugin.entry_point, plugin.target && createMutedText(h("code", null, plugin.target))],
        [
          createStateBadge(plugin.state),
          plugin.state !== "not_allowed" && plugin.error && h("p.error", null, plugin.error),
        ],
        plugin.operators.length
          ? plugin.operators.map((ref) => h("p", null, h("code", null, ref)))
          : createMutedText(plugin.state === "not_allowed" ? "Not imported" : "None"),
        actionButton,
      ];
    };
    const [listed, { history }] = [listPlugins(allowlist), allowlist];
    setChildren(
      plugins,
      listed.length
        ? createTable(
            ["Package", "Entry point", "State", "Operators", "Decision"],
            listed.map(renderPluginRow),
          )
        : createMutedText(
            "No package with an ",
            h("code", null, "artisan_dagster.operators"),
            " entry point is installed.",
          ),
    );
    setChildren(
      decisions,
      history.length
        ? createTable(["When", "Decision", "Plugin", "By", "Reason"], history.map(renderHistoryRow))
        : createMutedText("No decisions yet."),
    );
    toFocus?.focus();
  };
  const view = h(
    "div.allowlist",
    null,
    h(
      "header.heading",
      null,
      h("h1", { tabindex: -1 }, "Allowlist"),
      createMutedText(
        "A plugin is not imported until a person allows it. Each version needs its own decision.",
      ),
    ),
    isAgent &&
      h(
        "p.notice",
        null,
        "The agent's token has read-only access to the allowlist and cannot change it. Open the link that the server printed.",
      ),
    createCard("Plugins", null, plugins),
    createCard("History", null, decisions),
  );
  renderAllowlist(await callApi("/operators/allowlist", { signal }));
  return view;
}
