"""Migration of stored models to the current format, in memory. The files on disk are never modified.

Format 1 had one fixed detector, which its model.json does not describe, and stored the U-Net as one vector.
"""

from typing import TYPE_CHECKING, Any

from nsaad_bids.model.description import DetectorDescription, NamedTensors
from nsaad_bids.networks.graph import INPUT, Graph, GraphBuilder

if TYPE_CHECKING:
    import numpy as np

FORMAT_1_NETWORK = "unet"
FORMAT_1_WEIGHTS_ARRAY = "unet_weights"


def migrate_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Return the format-2 equivalent of a format-1 model.json. The model id is unchanged."""
    files = [
        entry | {"owner": "network", "name": FORMAT_1_NETWORK}
        if entry["name"] == FORMAT_1_WEIGHTS_ARRAY
        else entry
        for entry in document["files"]
    ]
    has_network = any(entry["owner"] == "network" for entry in files)
    detector = build_format_1_description() if has_network else None
    return document | {"pipeline_version": 1, "detector": detector, "files": files}


def unflatten_format_1_weights(weights: np.ndarray) -> NamedTensors:
    """Split the weight vector, which holds each layer's matrix followed by its bias, in graph order."""
    tensors, offset = {}, 0
    for node in _build_format_1_graph():
        if "shape" in node:
            row_count, column_count = node["shape"]
            rows = weights[offset : offset + (row_count + 1) * column_count].reshape(-1, column_count)
            tensors[node["name"]], tensors[f"{node['name']}_bias"] = rows[:-1], rows[-1]
            offset += rows.size
    return tensors


def build_format_1_description() -> DetectorDescription:
    """Describe the detector of every format-1 model of the default method."""
    return {
        "networks": {
            FORMAT_1_NETWORK: {
                "kind": "warped_atlas_grid",
                "inputs": ["z_score", "mirrored_z_score", "intensity", "normative_mean"],
                "outputs": ["hypointense", "hyperintense"],
                "graph": _build_format_1_graph(),
            }
        },
        "channels": [
            {"name": "z_fine", "kind": "z_score", "polarity": "hypointense", "weight": 1.0, "scale": "fine"},
            {
                "name": "z_medium",
                "kind": "z_score",
                "polarity": "hypointense",
                "weight": 0.7,
                "scale": "medium",
            },
            {
                "name": "unet_hypointense",
                "kind": "network_logit",
                "polarity": "hypointense",
                "weight": 1.0,
                "network": FORMAT_1_NETWORK,
            },
            {
                "name": "unet_hyperintense",
                "kind": "network_logit",
                "polarity": "hyperintense",
                "weight": 0.7,
                "network": FORMAT_1_NETWORK,
                "max_surface_logit": -1.8,
            },
            {
                "name": "supervoxel_svm",
                "kind": "supervoxel_svm",
                "polarity": "hypointense",
                "weight": 0.6,
                "histogram_channel": "z_fine",
                "support_channel": "z_medium",
            },
        ],
        "segmenter": {"kind": "logit_and_intensity", "network": FORMAT_1_NETWORK},
    }


def _build_format_1_graph() -> Graph:
    builder = GraphBuilder(4)
    blocks = builder.add_op("space_to_depth", INPUT)
    half = builder.add_op("relu", builder.add_layer("conv", "stem", blocks, 32))
    quarter = builder.add_residual_block("early_quarter", builder.add_downsampling("down_quarter", half, 48))
    eighth = builder.add_residual_block("early_eighth", builder.add_downsampling("down_eighth", quarter, 48))
    eighth = builder.add_residual_block("late_eighth", eighth)
    quarter = builder.add_residual_block(
        "late_quarter", builder.add_upsampling("up_quarter", eighth, quarter)
    )
    half = builder.add_residual_block("late_half", builder.add_upsampling("up_half", quarter, half))
    builder.add_head(half, blocks, 8, 2)
    return builder.nodes
