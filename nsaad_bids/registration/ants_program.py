"""One call of ANTsPy, in the older Python that it needs. Nothing of nsaad_bids can be imported there.

usage: ants_program.py DIRECTORY TRANSFORM_TYPE

Reads DIRECTORY/inputs.npz, and writes DIRECTORY/output.npy: a 4 x 4 matrix, or a displacement field of
shape (3, x, y, z) in mm. Coordinates are RAS: ITK assumes LPS only when it reads or writes a file.
"""

import sys

import ants
import numpy as np

# By default SyN takes 40 steps at 4 mm and 20 at 2 mm on a 1 mm scan. These do so at 2 mm, after 40 at 8 mm.
SYN_ITERATIONS = (40, 40, 20)

directory, transform_type = sys.argv[1:]
inputs = np.load(f"{directory}/inputs.npz")
images = {
    name: ants.from_numpy(inputs[name], inputs["origin"].tolist(), inputs["spacing"].tolist())
    for name in ("fixed", "moving", "mask")
}
# A fixed seed for the affine stage's random samples, with no other change to the settings.
ants.config.set_ants_deterministic(on=False, seed_value=1)
path = ants.registration(
    **images,
    type_of_transform=transform_type,
    initial_transform="identity",
    mask_all_stages=True,
    reg_iterations=SYN_ITERATIONS,
    outprefix=f"{directory}/ants-",
)["fwdtransforms"][0]
if transform_type == "Affine":
    transform = ants.read_transform(path)
    output = np.eye(4)
    output[:3, :3] = transform.parameters[:9].reshape(3, 3)
    output[:3, 3] = transform.apply_to_point((0, 0, 0))
else:
    output = np.moveaxis(ants.image_read(path).numpy(), -1, 0)
np.save(f"{directory}/output.npy", output)
