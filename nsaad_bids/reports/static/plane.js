// One orthogonal plane of the viewer: draws a slice, and maps pointer positions to voxels.

import { createElement, query, queryAll } from "#dom";
import { AXES, applyAffine } from "#grid";

/** The outline styles. A scene's `getOutline(index)` returns one of these values. */
export const OUTLINE = { none: 0, finding: 1, candidate: 2, dropped: 3 };

const OUTLINE_WIDTH_PX = 1.5;
const CROSSHAIR_GAP_PX = 10;
const CROSSHAIR_COLOR = "#7dff8a99";
const MAX_HEAT_OPACITY = 0.7;
// The heat map fades in over this fraction of its range, so that its threshold draws no false edge.
const HEAT_FADE_FRACTION = 0.2;

export class Plane {
  constructor(viewer, figure) {
    Object.assign(this, { viewer, figure, axis: Number(figure.dataset.axis), canvas: query("canvas", figure) });
    [this.columnAxis, this.rowAxis] = AXES.filter((axis) => axis !== this.axis);
    this.sliceCanvas = createElement("canvas");
  }

  /** Return the CSS pixels per voxel, horizontally and vertically. At zoom 1 the scene's `box` fills the canvas. */
  getScale() {
    const { scene, zoom } = this.viewer;
    const { spacingMm } = scene.grid;
    const getExtentMm = (axis) => (scene.box[axis][1] - scene.box[axis][0]) * spacingMm[axis];
    const { clientWidth, clientHeight } = this.canvas;
    const pixelsPerMm = zoom * Math.min(clientWidth / getExtentMm(this.columnAxis), clientHeight / getExtentMm(this.rowAxis));
    return [pixelsPerMm * spacingMm[this.columnAxis], pixelsPerMm * spacingMm[this.rowAxis]];
  }

  /** Return the canvas position, in CSS pixels, of a voxel's centre. */
  toCanvas(voxel) {
    const [xScale, yScale] = this.getScale();
    const { center } = this.viewer;
    return [
      this.canvas.clientWidth / 2 + (voxel[this.columnAxis] - center[this.columnAxis]) * xScale,
      this.canvas.clientHeight / 2 - (voxel[this.rowAxis] - center[this.rowAxis]) * yScale,
    ];
  }

  /** Return the voxel under a pointer event. It may lie outside the grid. */
  toVoxel({ clientX, clientY }) {
    const [xScale, yScale] = this.getScale();
    const { left, top } = this.canvas.getBoundingClientRect();
    const { center, position } = this.viewer;
    return position
      .with(this.columnAxis, Math.round(center[this.columnAxis] + (clientX - left - this.canvas.clientWidth / 2) / xScale))
      .with(this.rowAxis, Math.round(center[this.rowAxis] - (clientY - top - this.canvas.clientHeight / 2) / yScale));
  }

  draw() {
    const { canvas, viewer } = this;
    if (!canvas.clientWidth) return;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);

    const { shape } = viewer.scene.grid;
    const [width, height] = [shape[this.columnAxis], shape[this.rowAxis]];
    const [xScale, yScale] = this.getScale();
    const [left, top] = this.toCanvas([0, 0, 0].with(this.columnAxis, -0.5).with(this.rowAxis, height - 0.5));
    const { pixels, outlines } = this.sampleSlice(width, height);
    Object.assign(this.sliceCanvas, { width, height }).getContext("2d").putImageData(pixels, 0, 0);
    context.imageSmoothingEnabled = viewer.isEnabled("smooth");
    context.drawImage(this.sliceCanvas, left, top, width * xScale, height * yScale);

    if (viewer.isEnabled("outlines")) this.drawOutlines(context, outlines, width, new DOMMatrix([xScale, 0, 0, yScale, left, top]));
    if (viewer.isEnabled("crosshair")) this.drawCrosshair(context);
    this.drawCursor(context);
    this.updateLabels();
  }

  /** Return the slice's RGBA pixels and outline styles, in rows from the top. */
  sampleSlice(width, height) {
    const { viewer } = this;
    const { grid, mirror, getOutline, heatMap } = viewer.scene;
    const [intensities, grayLevels] = [viewer.intensities, viewer.buildGrayLevels()];
    const heatValues = viewer.isEnabled("heat") && viewer.heatValues;
    const isMirrored = viewer.isEnabled("mirror");
    const pixels = new ImageData(width, height);
    const outlines = new Uint8Array(width * height);
    const voxel = [...viewer.position];
    for (let pixel = 0; pixel < outlines.length; pixel++) {
      voxel[this.columnAxis] = pixel % width;
      voxel[this.rowAxis] = height - 1 - Math.floor(pixel / width);
      const index = grid.toIndex(voxel);
      let intensity = intensities[index];
      if (isMirrored) {
        const source = applyAffine(mirror, voxel).map(Math.round);
        intensity = grid.containsVoxel(source) ? intensities[grid.toIndex(source)] : 0;
      }
      const gray = grayLevels[intensity];
      const heat = heatValues ? Math.min((heatValues[index] - heatMap.range[0]) / (heatMap.range[1] - heatMap.range[0]), 1) : 0;
      const opacity = heat > 0 ? MAX_HEAT_OPACITY * Math.min(heat / HEAT_FADE_FRACTION, 1) : 0;
      const color = viewer.heatColors[opacity && Math.round(heat * 255)];
      for (let channel = 0; channel < 3; channel++) pixels.data[4 * pixel + channel] = gray + opacity * (color[channel] - gray);
      pixels.data[4 * pixel + 3] = 255;
      outlines[pixel] = getOutline(index);
    }
    return { pixels, outlines };
  }

  /** The outlines are not mirrored: on the mirror image they enclose the contralateral tissue. */
  drawOutlines(context, outlines, width, sliceToCanvas) {
    const paths = Object.values(OUTLINE).map(() => new Path2D());
    outlines.forEach((style, pixel) => {
      if (!style) return;
      const [x, y] = [pixel % width, Math.floor(pixel / width)];
      const addEdge = (startX, startY, endX, endY) => {
        paths[style].moveTo(startX, startY);
        paths[style].lineTo(endX, endY);
      };
      if (outlines[pixel - width] !== style) addEdge(x, y, x + 1, y);
      if (outlines[pixel + width] !== style) addEdge(x, y + 1, x + 1, y + 1);
      if (x === 0 || outlines[pixel - 1] !== style) addEdge(x, y, x, y + 1);
      if (x === width - 1 || outlines[pixel + 1] !== style) addEdge(x + 1, y, x + 1, y + 1);
    });
    Object.assign(context, { lineWidth: OUTLINE_WIDTH_PX, lineCap: "square" });
    for (const name of ["dropped", "candidate", "finding"]) {
      const path = new Path2D();
      path.addPath(paths[OUTLINE[name]], sliceToCanvas);
      context.strokeStyle = getComputedStyle(this.canvas).getPropertyValue(`--${name}`);
      context.stroke(path);
    }
  }

  drawCrosshair(context) {
    const [x, y] = this.toCanvas(this.viewer.position).map((value) => Math.floor(value) + 0.5);
    const [gap, { clientWidth, clientHeight }] = [CROSSHAIR_GAP_PX, this.canvas];
    Object.assign(context, { lineWidth: 1, strokeStyle: CROSSHAIR_COLOR });
    context.stroke(new Path2D(`M0 ${y}H${x - gap}M${x + gap} ${y}H${clientWidth}M${x} 0V${y - gap}M${x} ${y + gap}V${clientHeight}`));
  }

  /** Draw the section of the brush's sphere with this plane. */
  drawCursor(context) {
    const { cursorVoxel, tool, position, scene } = this.viewer;
    if (!cursorVoxel || !tool?.getRadiusMm) return;
    const distanceMm = (cursorVoxel[this.axis] - position[this.axis]) * scene.grid.spacingMm[this.axis];
    const squaredRadius = tool.getRadiusMm() ** 2 - distanceMm ** 2;
    if (squaredRadius <= 0) return;
    const pixelsPerMm = this.getScale()[0] / scene.grid.spacingMm[this.columnAxis];
    Object.assign(context, { lineWidth: 1, strokeStyle: "#fff" });
    context.beginPath();
    context.arc(...this.toCanvas(cursorVoxel), Math.sqrt(squaredRadius) * pixelsPerMm, 0, 2 * Math.PI);
    context.stroke();
  }

  updateLabels() {
    const { position, scene } = this.viewer;
    const edgeLabels = this.axis === 0 ? "PA" : this.viewer.isEnabled("mirror") ? "RL" : "LR";
    queryAll(".edge-label", this.figure).forEach((label, index) => (label.textContent = edgeLabels[index]));
    const isLeft = position[0] < applyAffine(scene.mirror, position)[0];
    const side = this.axis === 0 ? `, ${isLeft === this.viewer.isEnabled("mirror") ? "right" : "left"} side` : "";
    query("output", this.figure).textContent = `${position[this.axis] + 1} of ${scene.grid.shape[this.axis]}${side}`;
    Object.assign(query("input", this.figure), { max: scene.grid.shape[this.axis] - 1, value: position[this.axis] });
  }
}
