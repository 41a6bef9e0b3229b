// The served page's mask editor: loads a scan at its own resolution, and connects the viewer, tools and saver.

import { renderRatingButtons } from "#detail";
import { createButton, createElement, query, queryAll, setChildren, setPressedButton } from "#dom";
import { EditableMask } from "#editable_mask";
import { formatVolume } from "#format";
import { VoxelGrid, encodeRuns, fillRuns } from "#grid";
import { MaskSaver, readDraft } from "#mask_saver";
import { OUTLINE } from "#plane";
import { MARKS, createReviewTag, isAmended } from "#ratings";
import { getScanPath, sendRequest } from "#server_store";
import { createBrushTool, createRegionTool, createResizeTool } from "#tools";
import { Viewer } from "#viewer";

const TOOLS = {
  navigate: { key: "v", create: () => null },
  resize: { key: "g", create: createResizeTool },
  region: { key: "f", create: createRegionTool },
  brush: { key: "b", create: (viewer, session) => createBrushTool(viewer, session, 1) },
  eraser: { key: "x", create: (viewer, session) => createBrushTool(viewer, session, 0) },
};
const STATUS_LABELS = { saved: "Saved", saving: "Saving…", failed: "Not saved", conflict: "Not saved" };

export class Editor {
  /** { scan, grid, mask, regionLabels, saver } of the scan that is open and loaded. */
  session = null;
  #toolName = "navigate";
  #loadCount = 0;

  constructor(store, page) {
    Object.assign(this, { store, page, root: query("#editor"), viewer: new Viewer(query("#editor .viewer")) });
    for (const button of queryAll("[data-tool]")) button.onclick = () => this.#selectTool(button.dataset.tool);
    for (const input of queryAll(".setting input[data-unit]")) {
      input.oninput = () => (query("output", input.parentNode).textContent = input.value + input.dataset.unit);
      input.oninput();
    }
    query("#undo").onclick = () => this.#changeHistory("undo");
    query("#redo").onclick = () => this.#changeHistory("redo");
    query("#close-editor").onclick = () => this.close();
    query("#previous-scan").onclick = () => this.#moveToScan(-1);
    query("#next-scan").onclick = () => this.#moveToScan(1);
  }

  get isOpen() {
    return !this.root.hidden;
  }

  async open(scan) {
    const loadCount = ++this.#loadCount;
    this.#unload();
    Object.assign(this, { scan, loadError: scan.status === "ok" ? null : `Not examined: ${scan.reason}` });
    this.#setVisible(true);
    try {
      if (!this.loadError) await this.#load(scan, () => loadCount === this.#loadCount);
    } catch (error) {
      if (loadCount === this.#loadCount) this.loadError = `This scan cannot be opened: ${error.message}`;
    }
    this.render();
  }

  async close() {
    if (!(await this.#finishSaving())) return;
    this.#loadCount++;
    this.#unload();
    this.#setVisible(false);
    this.page.selectScan(this.scan);
    query("#rows").focus();
  }

  render() {
    if (!this.isOpen) return;
    const { scan, session, store } = this;
    setChildren(query("#editor-title"), createElement("h1", {}, scan.scan), createReviewTag(store.getState(scan)));
    query("#editor-volume").textContent = session ? `${formatVolume(session.mask.voxelCount * session.grid.voxelMl)} ml` : "";
    const status = query("#editor-status");
    status.dataset.status = session?.saver.status ?? "";
    status.textContent = session ? STATUS_LABELS[session.saver.status] : this.loadError ? "" : "Loading…";
    query("#undo").disabled = !session?.mask.canUndo;
    query("#redo").disabled = !session?.mask.canRedo;
    renderRatingButtons(query("#editor-actions"), store, scan, (mark) => this.#rateScan(mark));
    const warnings = scan.qc_warnings.length > 0 && createElement("p", { class: "notice" }, scan.qc_warnings.join(" "));
    setChildren(query("#editor-notices"), this.#createErrorNotice() || warnings);
  }

  handleKey(key, event) {
    const toolName = Object.keys(TOOLS).find((name) => TOOLS[name].key === key);
    const mark = Object.keys(MARKS).find((name) => MARKS[name].key === key);
    if (toolName) this.#selectTool(toolName);
    else if (mark && !event.repeat) this.#rateScan(mark);
    else if (key === "Control+z") this.#changeHistory(event.shiftKey ? "redo" : "undo");
    else if (key === "Control+y") this.#changeHistory("redo");
    else if (key === "j" || key === "k") this.#moveToScan(key === "j" ? 1 : -1);
    else if (key === "[" || key === "]") this.#stepBrushRadius(key === "]" ? 1 : -1);
    else if (key === "Escape") this.close();
    else return this.viewer.handleKey(key, event);
    return true;
  }

  #setVisible(isVisible) {
    this.root.hidden = !isVisible;
    document.body.classList.toggle("editing", isVisible);
    this.render();
  }

  #unload() {
    this.viewer.endDrag();
    this.viewer.clearScene();
    this.session = this.viewer.tool = null;
    delete this.root.dataset.scan;
  }

  async #load(scan, isStillRequested) {
    const requests = new Map();
    const loadVolume = (name) => {
      const request = requests.get(name) ?? sendRequest(getScanPath(scan, `volumes/${name}`)).then((buffer) => new Uint8Array(buffer));
      requests.set(name, request);
      request.catch(() => requests.delete(name));
      return request;
    };
    const [scene] = await Promise.all([sendRequest(getScanPath(scan, "scene")), loadVolume("T1w")]);
    this.store.updateScan(scene.scan);
    const grid = new VoxelGrid(scene.grid);
    const voxels = fillRuns(new Uint8Array(grid.voxelCount), scene.mask_runs);
    const regionLabels = new Uint16Array(grid.voxelCount);
    const state = this.store.getState(scan);
    const loadOverlays = async () => {
      const { regions, heat_map: heatMap } = await sendRequest(getScanPath(scan, "overlays"));
      for (const { label, candidate, runs } of regions) {
        const isDropped = state.dropped.includes(label);
        if (candidate || isDropped) fillRuns(regionLabels, runs, label);
        if (isDropped || state.added.includes(label)) fillRuns(voxels, runs, Number(!isDropped));
      }
      return heatMap && { ...heatMap, load: () => loadVolume("heat") };
    };
    const getOutline = (index) => {
      if (voxels[index]) return OUTLINE.finding;
      return !regionLabels[index] ? OUTLINE.none : state.dropped.includes(regionLabels[index]) ? OUTLINE.dropped : OUTLINE.candidate;
    };
    // Editing starts from the mask with its amendments. Without any, the overlays can follow the first display.
    const heatMapRequest = loadOverlays();
    if (isAmended(state)) await heatMapRequest;
    if (!isStillRequested()) return;
    const contrasts = scene.contrasts.map((contrast) => ({ ...contrast, load: () => loadVolume(contrast.name) }));
    await this.viewer.setScene({ ...scene, grid, contrasts, heatMap: null, getOutline });
    if (!isStillRequested()) return;
    this.#startSession(scan, grid, voxels, regionLabels, scene.scan.mask_checksum);
    const heatMap = await heatMapRequest;
    if (!isStillRequested()) return;
    query("[data-tool=resize]").disabled = !heatMap;
    this.viewer.setHeatMap(heatMap);
    this.root.dataset.scan = scan.scan;
  }

  #startSession(scan, grid, voxels, regionLabels, checksum) {
    const saver = new MaskSaver(this.store, scan, checksum, () => this.render());
    const mask = new EditableMask(voxels, () => {
      saver.saveVoxels(voxels);
      this.render();
    });
    this.session = { scan, grid, mask, regionLabels, saver };
    const draft = readDraft(this.store, scan);
    if (draft && String(draft.runs) === String(encodeRuns(voxels))) saver.discardEdits();
    else if (draft) {
      saver.expectedChecksum = draft.expected_checksum;
      mask.replaceVoxels(fillRuns(new Uint8Array(grid.voxelCount), draft.runs));
    }
    query("[data-tool=resize]").disabled = true;
    // Each scan starts with the crosshair, so that a first click cannot edit it by accident.
    this.#selectTool("navigate");
    this.render();
  }

  #selectTool(name) {
    if (!this.session || query(`[data-tool=${name}]`).disabled) return;
    this.viewer.endDrag();
    this.session.mask.commit();
    this.#toolName = this.root.dataset.activeTool = name;
    this.viewer.tool = TOOLS[name].create(this.viewer, this.session);
    setPressedButton(this.root, "tool", name);
    for (const element of queryAll("[data-for]", this.root)) element.hidden = !element.dataset.for.split(" ").includes(name);
    this.viewer.draw();
  }

  #stepBrushRadius(stepCount) {
    query("#brush-radius").stepUp(stepCount);
    query("#brush-radius").oninput();
    this.viewer.draw();
  }

  #changeHistory(direction) {
    this.viewer.endDrag();
    this.session?.mask[direction]();
    // The resize tool's voxel order belongs to the mask as it was.
    this.#selectTool(this.#toolName);
  }

  async #finishSaving() {
    this.viewer.endDrag();
    this.session?.mask.commit();
    return this.session ? this.session.saver.flush() : true;
  }

  async #moveToScan(rowCount) {
    if (!(await this.#finishSaving())) return;
    this.page.moveSelection(rowCount);
    if (this.page.selected !== this.scan) this.open(this.page.selected);
  }

  async #rateScan(mark) {
    const { scan, session } = this;
    // A rating names the checksum of the mask that the rater has seen, so that mask must be loaded and saved.
    if (!(session || this.loadError) || !(await this.#finishSaving()) || session?.saver.isOutdated || session !== this.session) return;
    this.page.rateSelected(mark);
    if (this.page.selected !== scan) this.open(this.page.selected);
  }

  #createErrorNotice() {
    const createNotice = (text, ...buttons) => createElement("div", { class: "notice error", role: "alert" }, createElement("span", {}, text), buttons);
    if (this.loadError) return createNotice(`${this.loadError}.`);
    const saver = this.session?.saver;
    const reload = () => {
      saver.discardEdits();
      this.open(this.scan);
    };
    const change = `${this.scan.edited_by ?? "Someone"} changed this mask after you opened it.`;
    if (saver?.status === "conflict") {
      const text = `Not saved: ${change} Whichever you choose, the other version is kept under superseded/.`;
      return createNotice(text, createButton("Load theirs", async () => (await saver.archiveEdits()) && reload()), createButton("Use mine", () => saver.replaceOtherMask()));
    }
    if (saver?.status === "failed") {
      const advice = saver.isDraftStored ? "This browser keeps your edits, and tries again." : "Keep this page open: it tries again.";
      return createNotice(`Not saved: ${saver.errorMessage}. ${advice}`, createButton("Discard my edits", reload));
    }
    if (saver?.isOutdated) return createNotice(change, createButton("Load theirs", reload));
    return this.store.errors.size > 0 && createNotice([...this.store.errors.values()].join(" "));
  }
}
