// The editing tools. Each is a `Viewer.tool`, and works on a session: { grid, mask, regionLabels }.

import { query } from "#dom";
import { formatVolume } from "#format";
import { computeResizeOrder, findConnectedRegion, findSphereVoxels, interpolateLine, isWithinRadius } from "#mask_operations";

// A finding can grow to this multiple of its volume in one gesture, and a small one by at least MIN_GROWTH_ML.
const MAX_GROWTH_FACTOR = 2;
const MIN_GROWTH_ML = 3;

const getNumber = (selector) => query(selector).valueAsNumber;

/** Return a test for voxels whose intensity, in the displayed contrast, is within the tolerance of the seed's. */
function createSimilarityTest({ intensities, contrast }, seed) {
  const tolerance = (getNumber("#tolerance") / 100) * (contrast.window[1] - contrast.window[0]);
  return (index) => Math.abs(intensities[index] - intensities[seed]) <= tolerance;
}

/** A spherical brush (`value` 1) or eraser (`value` 0). The intensity reference is the stroke's first voxel. */
export function createBrushTool(viewer, { grid, mask }, value) {
  let previous, isSimilar;
  const paintSphere = (center) => mask.setVoxels(findSphereVoxels(grid, center, getNumber("#brush-radius")).filter(isSimilar), value);
  return {
    getRadiusMm: () => getNumber("#brush-radius"),
    start(voxel) {
      previous = voxel;
      isSimilar = query("#keep-similar").checked ? createSimilarityTest(viewer, grid.toIndex(grid.clampVoxel(voxel))) : () => true;
      paintSphere(voxel);
      viewer.draw();
    },
    move(voxel) {
      interpolateLine(previous, voxel).forEach(paintSphere);
      previous = voxel;
      viewer.draw();
    },
    end: () => mask.commit(),
  };
}

/** A click removes a connected component of the mask, adds a candidate, or adds connected voxels of similar intensity. */
export function createRegionTool(viewer, { grid, mask, regionLabels }) {
  return {
    start(voxel) {
      if (!grid.containsVoxel(voxel)) return;
      const seed = grid.toIndex(voxel);
      if (mask.voxels[seed]) mask.setVoxels(findConnectedRegion(grid, seed, (index) => mask.voxels[index]), 0);
      else if (regionLabels[seed]) mask.setVoxels(findConnectedRegion(grid, seed, (index) => regionLabels[index] === regionLabels[seed]), 1);
      else {
        const [isSimilar, radiusMm] = [createSimilarityTest(viewer, seed), getNumber("#region-radius")];
        // 6-connectivity leaks through thin walls less than 26-connectivity does.
        mask.setVoxels(findConnectedRegion(grid, seed, (index) => isSimilar(index) && isWithinRadius(grid, voxel, grid.toVoxel(index), radiusMm), 6), 1);
      }
      mask.commit();
      viewer.setPosition(voxel);
    },
  };
}

/** The slider's value is the number of voxels that the selected finding has gained. */
export function createResizeTool(viewer, { grid, mask }) {
  const [slider, output] = [query("#resize"), query("#resize-volume")];
  const selectFinding = async (voxel) => {
    Object.assign(slider, { disabled: true, min: -1, max: 1, value: 0 });
    output.textContent = "";
    const probabilities = await viewer.scene.heatMap.load();
    const seed = grid.toIndex(voxel);
    if (viewer.tool !== tool || !mask.voxels[seed]) return;
    const region = findConnectedRegion(grid, seed, (index) => mask.voxels[index]);
    const maxGrowthCount = Math.max((MAX_GROWTH_FACTOR - 1) * region.length, Math.round(MIN_GROWTH_ML / grid.voxelMl));
    const { growth, shrinkage } = computeResizeOrder(grid, mask.voxels, region, probabilities, maxGrowthCount);
    const showVolume = (change) => (output.textContent = `${formatVolume((region.length + change) * grid.voxelMl)} ml`);
    slider.oninput = () => {
      const [addedCount, removedCount] = [Math.max(slider.valueAsNumber, 0), Math.max(-slider.valueAsNumber, 0)];
      mask.setVoxels(growth.slice(0, addedCount), 1);
      mask.setVoxels(growth.slice(addedCount), 0);
      mask.setVoxels(shrinkage.slice(0, removedCount), 0);
      mask.setVoxels(shrinkage.slice(removedCount), 1);
      showVolume(slider.valueAsNumber);
      viewer.draw();
    };
    slider.onchange = () => mask.commit();
    Object.assign(slider, { disabled: false, min: -shrinkage.length, max: growth.length, value: 0 });
    showVolume(0);
  };
  const tool = {
    start(voxel) {
      viewer.setPosition(voxel);
      selectFinding(viewer.position);
    },
  };
  selectFinding(viewer.position);
  return tool;
}
