// Three linked planes with a crosshair, zoom, and window and level. The subject's page and the editor share it.

import { createButton, query, queryAll, readJsonElement, setChildren, setPressedButton } from "#dom";
import { applyAffine, clamp } from "#grid";
import { Plane } from "#plane";

const ZOOM_STEP = 1.25;
const MAX_ZOOM = 16;
const FAST_SLICE_STEP = 5;
// A touchpad sends many small wheel events. This much scrolling, in pixels, counts as one step.
const WHEEL_STEP_PX = 40;
const OPTION_KEYS = { m: "mirror", p: "heat", o: "outlines", h: "crosshair" };

/**
 * @typedef {object} Scene The volumes of one scan. Each is a Uint8Array on `grid`.
 * @property {VoxelGrid} grid
 * @property {number[][]} box Start and end index, on each axis, of the region that fills a plane at zoom 1.
 * @property {number[][]} mirror Affine from a voxel to its contralateral voxel.
 * @property {number[]} start Initial crosshair voxel.
 * @property {{name: string, window: number[], load: Function}[]} contrasts `window` is the default intensity range.
 * @property {{name: string, range: number[], labels: string[], load: Function} | null} heatMap
 * @property {(index: number) => number} getOutline
 */

export class Viewer {
  /** Receives the primary button in place of the crosshair: { start(voxel), move?(voxel), end?(), getRadiusMm?() }. */
  tool = null;
  scene = null;
  #wheelDistance = 0;

  constructor(root) {
    this.root = root;
    this.heatColors = readJsonElement("#heat-colors");
    this.planes = queryAll(".plane", root).map((figure) => new Plane(this, figure));
    this.activePlane = this.planes[0];
    for (const plane of this.planes) this.#bindPlane(plane);
    for (const button of queryAll("[data-option]", root)) button.onclick = () => this.toggleOption(button.dataset.option);
    for (const input of queryAll(".window input", root)) input.oninput = () => this.draw();
    query("[data-zoom=in]", root).onclick = () => this.zoomBy(ZOOM_STEP);
    query("[data-zoom=out]", root).onclick = () => this.zoomBy(1 / ZOOM_STEP);
    query("[data-zoom=reset]", root).onclick = () => this.resetView();
    new ResizeObserver(() => this.draw()).observe(query(".planes", root));
  }

  /** Display `scene`, once its first contrast has loaded. */
  async setScene(scene) {
    this.pendingScene = scene;
    const intensities = await scene.contrasts[0].load();
    if (this.pendingScene !== scene) return;
    Object.assign(this, { scene, intensities, contrast: scene.contrasts[0], heatValues: null, position: [...scene.start] });
    const buttons = scene.contrasts.map((contrast) => createButton(contrast.name, () => this.selectContrast(contrast), { "data-contrast": contrast.name }));
    setChildren(query(".contrasts", this.root), buttons);
    setPressedButton(this.root, "contrast", this.contrast.name);
    this.resetView();
    this.root.dataset.loaded = "";
    this.setHeatMap(scene.heatMap);
  }

  setHeatMap(heatMap) {
    this.scene.heatMap = heatMap;
    for (const element of queryAll("[data-option=heat], .heat-legend", this.root)) element.hidden = !heatMap;
    for (const element of queryAll(".heat-name", this.root)) element.textContent = heatMap?.name;
    queryAll(".heat-legend .scale span", this.root).forEach((label, index) => (label.textContent = heatMap?.labels[index]));
    this.draw();
    if (this.isEnabled("heat")) this.loadHeatMap();
  }

  clearScene() {
    this.scene = this.pendingScene = null;
    delete this.root.dataset.loaded;
  }

  async selectContrast(contrast) {
    const { scene } = this;
    const intensities = await contrast.load();
    if (this.scene !== scene) return;
    Object.assign(this, { contrast, intensities });
    setPressedButton(this.root, "contrast", contrast.name);
    this.#resetWindow();
    this.draw();
  }

  async loadHeatMap() {
    const { scene } = this;
    const heatValues = await scene?.heatMap?.load();
    if (this.scene !== scene) return;
    this.heatValues = heatValues;
    this.draw();
  }

  isEnabled(option) {
    return query(`[data-option=${option}]`, this.root).ariaPressed === "true";
  }

  toggleOption(option) {
    query(`[data-option=${option}]`, this.root).ariaPressed = !this.isEnabled(option);
    if (option === "heat") this.loadHeatMap();
    this.draw();
  }

  /** Return the lookup table from stored intensity to gray level, for the current window and level. */
  buildGrayLevels() {
    const [width, level] = this.#getWindowInputs().map((input) => input.valueAsNumber);
    return Uint8ClampedArray.from({ length: 256 }, (_, intensity) => 255 * ((intensity - level) / width + 0.5));
  }

  setPosition(voxel) {
    this.position = this.scene.grid.clampVoxel(voxel);
    // When zoomed in, the other planes follow the crosshair along the axis that the active plane does not show.
    if (this.zoom > 1) this.center[this.activePlane.axis] = this.position[this.activePlane.axis];
    this.draw();
  }

  /** Move the crosshair to `voxel`, and bring it into view in every plane. */
  revealVoxel(voxel) {
    if (this.zoom > 1) this.center = [...voxel];
    this.setPosition(voxel);
  }

  stepSlice(sliceCount) {
    const { axis } = this.activePlane;
    this.setPosition(this.position.with(axis, this.position[axis] + sliceCount));
  }

  /** Zoom about `anchor`, a voxel that keeps its position on the screen. */
  zoomBy(factor, anchor = this.position) {
    if (!this.scene) return;
    const zoom = clamp(this.zoom * factor, 1 / ZOOM_STEP ** 2, MAX_ZOOM);
    this.center = this.center.map((value, axis) => anchor[axis] + ((value - anchor[axis]) * this.zoom) / zoom);
    this.zoom = zoom;
    this.draw();
  }

  resetView() {
    if (!this.scene) return;
    this.zoom = 1;
    this.center = this.scene.box.map(([start, end]) => (start + end - 1) / 2);
    this.#resetWindow();
    this.draw();
  }

  draw() {
    if (!this.scene) return;
    for (const plane of this.planes) plane.draw();
    const coordinates = applyAffine(this.scene.grid.affine, this.position).map((mm) => String(Math.round(mm)).replace("-", "−"));
    query(".coordinates", this.root).textContent = `${coordinates.join(", ")} mm`;
    query("[data-zoom=reset]", this.root).textContent = `${Math.round(100 * this.zoom)}%`;
  }

  /** Return whether `key` is one of the viewer's shortcuts. */
  handleKey(key, event) {
    if (!this.scene || (key.startsWith("Arrow") && event.target.matches("input[type=range]"))) return false;
    const { contrasts } = this.scene;
    const sliceCount = event.shiftKey ? FAST_SLICE_STEP : 1;
    const actions = {
      ArrowLeft: () => this.stepSlice(-sliceCount),
      ArrowRight: () => this.stepSlice(sliceCount),
      "+": () => this.zoomBy(ZOOM_STEP),
      "=": () => this.zoomBy(ZOOM_STEP),
      "-": () => this.zoomBy(1 / ZOOM_STEP),
      0: () => this.resetView(),
      c: () => this.selectContrast(contrasts[(contrasts.indexOf(this.contrast) + 1) % contrasts.length]),
    };
    const action = key in OPTION_KEYS ? () => this.toggleOption(OPTION_KEYS[key]) : actions[key];
    action?.();
    return Boolean(action);
  }

  #getWindowInputs() {
    return queryAll(".window input", this.root);
  }

  #resetWindow() {
    const [min, max] = this.contrast.window;
    const [widthInput, levelInput] = this.#getWindowInputs();
    widthInput.value = max - min;
    levelInput.value = (min + max) / 2;
  }

  #bindPlane(plane) {
    const { canvas, figure } = plane;
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerdown = (event) => this.scene && this.#startDrag(plane, event);
    canvas.onpointermove = (event) => {
      if (!this.scene) return;
      this.cursorVoxel = plane.toVoxel(event);
      if (this.drag) this.drag.move(event);
      else if (this.tool?.getRadiusMm) this.draw();
    };
    canvas.onpointerleave = () => {
      this.cursorVoxel = null;
      if (this.tool) this.draw();
    };
    canvas.onpointerup = canvas.onpointercancel = () => this.endDrag();
    canvas.onwheel = (event) => this.#handleWheel(plane, event);
    query("input", figure).oninput = ({ target }) => {
      this.activePlane = plane;
      if (this.scene) this.setPosition(this.position.with(plane.axis, target.valueAsNumber));
    };
    query("button", figure).onclick = () => {
      for (const other of this.planes) other.figure.classList.toggle("primary", other === plane);
      this.activePlane = plane;
      this.draw();
    };
  }

  endDrag() {
    this.drag?.end?.();
    this.drag = null;
  }

  #startDrag(plane, event) {
    this.endDrag();
    this.activePlane = plane;
    plane.canvas.setPointerCapture(event.pointerId);
    this.root.focus({ preventScroll: true });
    if (event.button === 2) this.drag = this.#createWindowDrag(event);
    else if (event.button === 1 || event.shiftKey) this.drag = this.#createPanDrag(plane, event);
    else {
      const moveCrosshair = (voxel) => this.setPosition(voxel);
      const tool = this.tool ?? { start: moveCrosshair, move: moveCrosshair };
      this.drag = { move: (next) => tool.move?.(plane.toVoxel(next)), end: () => tool.end?.() };
      tool.start(plane.toVoxel(event));
    }
  }

  #createWindowDrag(start) {
    const [widthInput, levelInput] = this.#getWindowInputs();
    const [width, level] = [widthInput.valueAsNumber, levelInput.valueAsNumber];
    const move = ({ clientX, clientY }) => {
      widthInput.value = width + (clientX - start.clientX) / 2;
      levelInput.value = level + (clientY - start.clientY) / 2;
      this.draw();
    };
    return { move };
  }

  #createPanDrag(plane, start) {
    const [xScale, yScale] = plane.getScale();
    const center = [...this.center];
    const move = ({ clientX, clientY }) => {
      this.center[plane.columnAxis] = center[plane.columnAxis] - (clientX - start.clientX) / xScale;
      this.center[plane.rowAxis] = center[plane.rowAxis] + (clientY - start.clientY) / yScale;
      this.draw();
    };
    return { move };
  }

  #handleWheel(plane, event) {
    // Until the viewer has the focus, the wheel scrolls the page.
    if (!this.scene || !(this.root.matches(":focus-within") || this.root.closest("#editor"))) return;
    event.preventDefault();
    this.#wheelDistance += event.deltaY;
    if (Math.abs(this.#wheelDistance) < WHEEL_STEP_PX) return;
    const direction = -Math.sign(this.#wheelDistance);
    this.#wheelDistance = 0;
    this.activePlane = plane;
    if (event.ctrlKey || event.metaKey) this.zoomBy(ZOOM_STEP ** direction, plane.toVoxel(event));
    else this.stepSlice(direction);
  }
}
