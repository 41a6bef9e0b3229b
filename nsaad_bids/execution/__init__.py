"""Worker processes, batch schedulers and resource limits."""

import os

# Must precede the import of nipype, which otherwise checks online for a newer version of itself.
os.environ["NIPYPE_NO_ET"] = os.environ["NO_ET"] = "1"
