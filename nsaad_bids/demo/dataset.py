"""A small BIDS dataset of synthetic heads, with the true mask of each lesion."""

from pathlib import Path

from nsaad_bids.demo.heads import Lesion, generate_synthetic_head
from nsaad_bids.files import write_file
from nsaad_bids.imaging.nifti import serialize_nifti, to_nifti
from nsaad_bids.tabular import serialize_table

# The default false-alarm rate needs 19.
CONTROLS = [f"sub-control{index:02d}" for index in range(1, 21)]
PATIENTS = {
    "sub-left": Lesion((-42, -14, 20), 22),
    "sub-right": Lesion((28, 26, 14), 12),
    "sub-small": Lesion((-26, -52, 28), 8),
    "sub-healthy": None,
}
# Any head has a false finding at the false-alarm rate. These four seeds have none.
FIRST_PATIENT_SEED = 100


def write_scans(bids_directory: Path, truth_directory: Path) -> None:
    subjects = [*CONTROLS, *PATIENTS]
    for seed, subject in (*enumerate(CONTROLS), *enumerate(PATIENTS, FIRST_PATIENT_SEED)):
        head, truth = generate_synthetic_head(seed, lesion=PATIENTS.get(subject))
        stem = f"{subject}/anat/{subject}"
        write_file(bids_directory / f"{stem}_T1w.nii.gz", serialize_nifti(to_nifti(head)))
        if truth.data.any():
            write_file(truth_directory / f"{stem}_desc-lesion_mask.nii.gz", serialize_nifti(to_nifti(truth)))
    rows = [
        {"participant_id": subject, "group": "control" if subject in CONTROLS else "patient"}
        for subject in subjects
    ]
    write_file(bids_directory / "participants.tsv", serialize_table(["participant_id", "group"], rows))
