// Entry point of a subject's page: one viewer for each scan, on volumes that are embedded in the page.

import { addKeyHandler, createElement, query, queryAll, readJsonElement } from "#dom";
import { VoxelGrid } from "#grid";
import { OUTLINE } from "#plane";
import { Viewer } from "#viewer";

/** Decode a grayscale image whose rows are the z columns of a volume. */
async function decodeImageVolume(source) {
  const image = new Image();
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src: source }));
  const context = createElement("canvas", { width: image.width, height: image.height }).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0);
  const rgba = context.getImageData(0, 0, image.width, image.height).data;
  return new Uint8Array(rgba.length / 4).map((_, index) => rgba[4 * index]);
}

/** Labels are not stored as an image, because some browsers add noise to the pixels that a script reads. */
async function inflateLabels(base64) {
  const compressed = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint16Array(await new Response(stream).arrayBuffer());
}

function upsampleByTwo(values, grid) {
  const [xCount, yCount, zCount] = grid.shape;
  const [, halfYCount, halfZCount] = grid.shape.map((size) => Math.ceil(size / 2));
  const volume = new Uint8Array(grid.voxelCount);
  for (let x = 0, index = 0; x < xCount; x++) {
    for (let y = 0; y < yCount; y++) {
      for (let z = 0; z < zCount; z++) volume[index++] = values[((x >> 1) * halfYCount + (y >> 1)) * halfZCount + (z >> 1)];
    }
  }
  return volume;
}

function memoize(load) {
  let result;
  return () => (result ??= load());
}

async function openViewer(viewer, article) {
  const { volumes, styles } = readJsonElement(".viewer-data", article);
  const grid = new VoxelGrid(volumes.grid);
  const labels = await inflateLabels(volumes.labels);
  const outlineByLabel = [OUTLINE.none];
  for (const [label, style] of Object.entries(styles)) outlineByLabel[label] = OUTLINE[style];
  const heatMap = volumes.heat_map;
  await viewer.setScene({
    grid,
    box: grid.shape.map((size) => [0, size]),
    mirror: volumes.mirror,
    start: volumes.start,
    contrasts: volumes.contrasts.map(({ name, source }) => ({ name, window: [0, 255], load: memoize(() => decodeImageVolume(source)) })),
    heatMap: heatMap && { ...heatMap, range: [0, 255], load: memoize(async () => upsampleByTwo(await decodeImageVolume(heatMap.source), grid)) },
    getOutline: (index) => outlineByLabel[labels[index]],
  });
  for (const button of queryAll("[data-center]", article)) {
    button.onclick = () => {
      viewer.revealVoxel(button.dataset.center.split(",").map(Number));
      viewer.root.focus();
    };
  }
}

function isInViewport({ root }) {
  const { top, bottom } = root.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

const viewers = [];
for (const article of queryAll(".scan")) {
  query(".copy", article)?.addEventListener("click", ({ target }) => {
    getSelection().selectAllChildren(query(".methods", article));
    if (document.execCommand("copy")) target.textContent = "Copied";
  });
  if (query(".viewer", article)) {
    viewers.push(new Viewer(query(".viewer", article)));
    openViewer(viewers.at(-1), article);
  }
}

const outlinesCheckbox = query("#outlines");
outlinesCheckbox.onchange = () => {
  for (const viewer of viewers) if (viewer.isEnabled("outlines") !== outlinesCheckbox.checked) viewer.toggleOption("outlines");
};

addKeyHandler((key, event) => {
  if (key === "o") return outlinesCheckbox.click();
  const viewer = viewers.find(({ root }) => root.matches(":focus-within")) ?? viewers.find(isInViewport);
  return viewer?.handleKey(key, event);
});
