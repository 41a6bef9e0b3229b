// A binary mask with undo and redo. A history step is the set of voxels that one gesture toggled.

export class EditableMask {
  #undoStack = [];
  #redoStack = [];
  #uncommitted = new Set();

  /** `onChange` is called after each commit, undo and redo that changed a voxel. */
  constructor(voxels, onChange) {
    Object.assign(this, { voxels, onChange, voxelCount: 0 });
    for (let index = voxels.indexOf(1); index >= 0; index = voxels.indexOf(1, index + 1)) this.voxelCount++;
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  get canRedo() {
    return this.#redoStack.length > 0;
  }

  setVoxels(indices, value) {
    for (const index of indices) {
      if (this.voxels[index] === value) continue;
      this.#toggleVoxel(index);
      if (!this.#uncommitted.delete(index)) this.#uncommitted.add(index);
    }
  }

  /** Make the mask equal to `voxels`, as one history step. */
  replaceVoxels(voxels) {
    for (let index = 0; index < voxels.length; index++) {
      if (voxels[index] !== this.voxels[index]) this.setVoxels([index], voxels[index]);
    }
    this.commit();
  }

  /** End the current gesture. */
  commit() {
    if (!this.#uncommitted.size) return;
    this.#undoStack.push(Uint32Array.from(this.#uncommitted));
    this.#uncommitted.clear();
    this.#redoStack.length = 0;
    this.onChange();
  }

  undo() {
    this.#applyStep(this.#undoStack, this.#redoStack);
  }

  redo() {
    this.#applyStep(this.#redoStack, this.#undoStack);
  }

  #applyStep(source, destination) {
    this.commit();
    const step = source.pop();
    if (!step) return;
    for (const index of step) this.#toggleVoxel(index);
    destination.push(step);
    this.onChange();
  }

  #toggleVoxel(index) {
    this.voxels[index] ^= 1;
    this.voxelCount += this.voxels[index] ? 1 : -1;
  }
}
