// Entry point of the review page that `nsaad ... review` serves.

import { addKeyHandler, createButton, createElement, query, readJsonElement, setChildren } from "#dom";
import { Editor } from "#editor";
import { readDraft } from "#mask_saver";
import { ReviewPage } from "#review";
import { ServerStore } from "#server_store";

const store = new ServerStore(readJsonElement("#scans"), readJsonElement("#server"));
let editor = null;
let scansWithDrafts = [];

function renderStatus() {
  const messages = [...store.errors.values()];
  scansWithDrafts = scansWithDrafts.filter((scan) => readDraft(store, scan));
  if (scansWithDrafts.length) messages.push(`This browser holds unsaved edits of ${scansWithDrafts.map(({ scan }) => scan).join(", ")}. Open each scan to save them.`);
  setChildren(query("#errors"), messages.map((message) => createElement("p", { class: "notice error", role: "alert" }, message)));
  const status = !store.pendingRatings.size ? "saved" : store.errors.has("rating") ? "failed" : "saving";
  query("#save-status").dataset.status = status;
  query("#save-status").textContent = { saved: "Saved", failed: "Not saved", saving: "Saving…" }[status];
  editor?.render();
}

// Registered before the list's handler, which ignores the keys that this one has handled.
addKeyHandler((key, event) => editor.isOpen && editor.handleKey(key, event));

const page = new ReviewPage(store, {
  openScan: (scan) => editor.open(scan),
  createActions: (scan) => scan?.status === "ok" && createButton(["Edit mask ", createElement("kbd", {}, "Enter")], () => editor.open(scan), { id: "open-editor" }),
  onRender: renderStatus,
});
editor = new Editor(store, page);
store.addEventListener("scanschange", page.renderGroups);

/** Every rating and edit is saved under the rater's name, so the page stays blocked until there is one. */
function requireRaterName() {
  if (!store.rater) return page.askForRaterName();
  scansWithDrafts = store.scans;
  renderStatus();
}

query("#rater-dialog").addEventListener("close", requireRaterName);
query("#rater").onblur = requireRaterName;
requireRaterName();

addEventListener("beforeunload", (event) => {
  if (store.pendingRatings.size || editor.session?.saver.hasUnsavedEdits) event.preventDefault();
});
