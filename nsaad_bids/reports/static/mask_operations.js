// The algorithms behind the editing tools. Each returns flat voxel indices and changes no volume.

/** Breadth-first flood fill from `seed` over the voxels that pass `isIncluded`, with 6- or 26-connectivity. */
export function findConnectedRegion(grid, seed, isIncluded, connectivity = 26) {
  const visited = new Uint8Array(grid.voxelCount);
  const region = [];
  const visit = (index) => {
    if (visited[index]) return;
    visited[index] = 1;
    if (isIncluded(index)) region.push(index);
  };
  visit(seed);
  for (const index of region) {
    if (connectivity === 6) grid.forEachFaceNeighbor(index, visit);
    else grid.forEachNeighbor(index, visit);
  }
  return region;
}

/** Return the voxels whose centres lie within `radiusMm` of `center`, in world space. */
export function findSphereVoxels(grid, center, radiusMm) {
  // One voxel more than the radius covers the shear that scanners' affines can have.
  const extents = grid.spacingMm.map((spacing) => Math.ceil(radiusMm / spacing) + 1);
  const min = center.map((value, axis) => Math.max(value - extents[axis], 0));
  const max = center.map((value, axis) => Math.min(value + extents[axis], grid.shape[axis] - 1));
  const indices = [];
  for (let x = min[0]; x <= max[0]; x++) {
    for (let y = min[1]; y <= max[1]; y++) {
      for (let z = min[2]; z <= max[2]; z++) {
        if (isWithinRadius(grid, center, [x, y, z], radiusMm)) indices.push(grid.toIndex([x, y, z]));
      }
    }
  }
  return indices;
}

export function isWithinRadius(grid, center, [x, y, z], radiusMm) {
  // The tolerance keeps float32 rounding in the affine from deciding voxels that lie exactly on the sphere.
  return grid.getSquaredDistance(x - center[0], y - center[1], z - center[2]) <= radiusMm ** 2 + 1e-3;
}

/** Return the voxels of the line from `start` (exclusive) to `end` (inclusive), so that a fast stroke has no gaps. */
export function interpolateLine(start, end) {
  const stepCount = Math.max(...end.map((value, axis) => Math.abs(value - start[axis])));
  return Array.from({ length: stepCount }, (_, step) => start.map((value, axis) => Math.round(value + ((end[axis] - value) * (step + 1)) / stepCount)));
}

/**
 * Priority flood with a bucket queue: return up to `maxCount` voxels, always taking the frontier's highest priority.
 *
 * `getPriority` returns 0..255, or -1 for a voxel that is excluded. Equal priorities are taken first in, first out,
 * so that the front advances evenly over a plateau.
 */
function runPriorityFlood(grid, seeds, getPriority, maxCount) {
  const buckets = Array.from({ length: 256 }, () => ({ indices: [], head: 0 }));
  const visited = new Uint8Array(grid.voxelCount);
  let highest = -1;
  const enqueue = (index) => {
    if (visited[index]) return;
    visited[index] = 1;
    const priority = getPriority(index);
    if (priority >= 0) buckets[priority].indices.push(index);
    highest = Math.max(highest, priority);
  };
  seeds.forEach(enqueue);
  const order = [];
  while (highest >= 0 && order.length < maxCount) {
    const bucket = buckets[highest];
    if (bucket.head === bucket.indices.length) highest--;
    else {
      order.push(bucket.indices[bucket.head++]);
      grid.forEachFaceNeighbor(order.at(-1), enqueue);
    }
  }
  return order;
}

/**
 * Return the order in which voxels join `region` as it grows, and leave it as it shrinks, along `probabilities`.
 *
 * Growth takes the highest-scoring adjacent voxel, and never one of score zero. Shrinkage takes the lowest-scoring
 * surface voxel, so it opens no holes. `region` is a connected component of `mask`.
 */
export function computeResizeOrder(grid, mask, region, probabilities, maxGrowthCount) {
  const [outerSurface, innerSurface] = [[], []];
  for (const index of region) {
    grid.forEachFaceNeighbor(index, (neighbor) => {
      if (mask[neighbor]) return;
      outerSurface.push(neighbor);
      innerSurface.push(index);
    });
  }
  return {
    growth: runPriorityFlood(grid, outerSurface, (index) => (mask[index] || !probabilities[index] ? -1 : probabilities[index]), maxGrowthCount),
    shrinkage: runPriorityFlood(grid, innerSurface, (index) => (mask[index] ? 255 - probabilities[index] : -1), region.length - 1),
  };
}
