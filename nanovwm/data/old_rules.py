"""Read episodes as the releases before format 4 did, for the runs and the models that those saved.

Such a run must resume on the same batches, and such a model expects the pictures, actions and states that it was shown.
training/upgrade.py sets `data.old_rules` for the one, and its nanovwm.json implies it for the other. Where a reader's
rules have changed, it leaves what it used to give in `Stored.formerly`.
"""

import numpy as np

from .episodes import Entry, Stored
from .frame_arrays import as_rgb, as_uint8, has_channels_first


def as_it_was_read(stored: Stored) -> Stored:
    """Return an episode as its reader used to give it."""
    stored = stored._replace(final_frame=None, upside_down=False, keeps_last_row=False, flaw="")
    stored = stored._replace(**stored.formerly)
    return stored._replace(other_views=tuple(as_it_was_read(view) for view in stored.other_views))


def as_it_was_split(entry: Entry) -> Entry:
    """Return an Entry that its name doesn't hold out."""
    return entry._replace(held_out=None) if entry.held_out_by_name else entry


def as_rgb_by_shape(array: np.ndarray) -> np.ndarray:
    """Convert images to uint8 [T, H, W, 3]. Any multiple of three channels was taken for a stack of RGB frames."""
    if array.ndim != 4 or array.size == 0:
        return as_rgb(array)
    images = array.transpose(0, 2, 3, 1) if has_channels_first(array.shape) else array  # [T, H, W, C]
    if images.shape[3] % 3 == 0:
        return np.ascontiguousarray(as_uint8(images[..., -3:]))
    is_grey_stack = len(images) > 1 and np.array_equal(images[1:, ..., :-1], images[:-1, ..., 1:])
    if images.shape[3] == 4 and not is_grey_stack and images[..., :3].any():
        return np.ascontiguousarray(as_uint8(images[..., :3]))
    return as_rgb(array)
