// Voxel grids. Volumes are flat typed arrays in C order (z varies fastest), in the axis order nearest to RAS.

export const AXES = [0, 1, 2];

export const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

/** Map a point through the first three rows of a 4 x 4 matrix. */
export const applyAffine = (affine, [x, y, z]) => AXES.map((row) => affine[row][0] * x + affine[row][1] * y + affine[row][2] * z + affine[row][3]);

export class VoxelGrid {
  /** `affine` maps voxel indices to the scan's world coordinates, RAS+ millimetres. */
  constructor({ shape, affine, spacing_mm: spacingMm, voxel_ml: voxelMl }) {
    Object.assign(this, { shape, affine, spacingMm, voxelMl });
    this.strides = [shape[1] * shape[2], shape[2], 1];
    this.voxelCount = shape[0] * shape[1] * shape[2];
  }

  toIndex([x, y, z]) {
    return x * this.strides[0] + y * this.strides[1] + z;
  }

  toVoxel(index) {
    return [Math.floor(index / this.strides[0]), Math.floor(index / this.strides[1]) % this.shape[1], index % this.shape[2]];
  }

  containsVoxel(voxel) {
    return AXES.every((axis) => voxel[axis] >= 0 && voxel[axis] < this.shape[axis]);
  }

  clampVoxel(voxel) {
    return voxel.map((value, axis) => clamp(value, 0, this.shape[axis] - 1));
  }

  /** Return the squared world distance, in mm², of a voxel offset. */
  getSquaredDistance(dx, dy, dz) {
    let sum = 0;
    for (const row of AXES) sum += (this.affine[row][0] * dx + this.affine[row][1] * dy + this.affine[row][2] * dz) ** 2;
    return sum;
  }

  /** Call `visit` with the index of each of the up to 6 face neighbours. */
  forEachFaceNeighbor(index, visit) {
    for (let axis = 0; axis < 3; axis++) {
      const stride = this.strides[axis];
      const position = Math.floor(index / stride) % this.shape[axis];
      if (position > 0) visit(index - stride);
      if (position < this.shape[axis] - 1) visit(index + stride);
    }
  }

  /** Call `visit` with each index in the 3 x 3 x 3 neighbourhood, the centre included. */
  forEachNeighbor(index, visit) {
    const [x, y, z] = this.toVoxel(index);
    const [xCount, yCount, zCount] = this.shape;
    for (let i = Math.max(x - 1, 0); i <= x + 1 && i < xCount; i++) {
      for (let j = Math.max(y - 1, 0); j <= y + 1 && j < yCount; j++) {
        for (let k = Math.max(z - 1, 0); k <= z + 1 && k < zCount; k++) visit((i * yCount + j) * zCount + k);
      }
    }
  }
}

/** Run-length encode a binary volume as alternating start (inclusive) and end (exclusive) indices. */
export function encodeRuns(mask) {
  const runs = [];
  for (let start = mask.indexOf(1); start >= 0; start = mask.indexOf(1, runs.at(-1))) {
    const end = mask.indexOf(0, start);
    runs.push(start, end < 0 ? mask.length : end);
  }
  return runs;
}

/** Set the voxels of `runs` to `value`, and return `volume`. */
export function fillRuns(volume, runs, value = 1) {
  for (let index = 0; index < runs.length; index += 2) volume.fill(value, runs[index], runs[index + 1]);
  return volume;
}
