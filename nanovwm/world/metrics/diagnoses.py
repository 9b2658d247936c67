"""Say in plain words why a model is useless: its tokenizer collapsed, it loses what moves, or it ignores its actions.

None of these shows in the loss or in PSNR when the things that move are small. Training's validation and eval.py both
call these functions, and each returns warnings that give the evidence, the likely cause and the fix.

`sums` [B, 2] are each clip's two sums of the motion score (motion.py). Only clips in which something moves count.

Shapes: B clips, F future frames, N codes per future frame.
"""

import numpy as np

from .motion import has_motion, motion_score

FEW_CLIPS = 8  # with fewer clips that move, bad luck can set off a warning, which then says so
FEW_CODES = 4  # a number and not a fraction of the codebook, since a few clips can't use much of a large one
MIN_CHANGING_FRAMES = 0.05  # the fraction of frames whose codes must differ anywhere from those of the frame before
GOOD_MOTION = 0.8  # a tokenizer that scores this has not collapsed, however few codes a simple world takes
MIN_TOKENIZER_MOTION = 0.5
MIN_ROLLOUT_MOTION = 0.2  # lower, since a good model of a random world often guesses wrong
MIN_ACTION_GAIN = 0.1  # the fraction of its motion score that a model should lose with another clip's actions
MIN_ACTION_DECIBELS = 0.25  # or else the PSNR that it should lose

TOKENIZER_FIX = (
    "Train with `--config world`, whose tokenizer is made to keep small moving things. If you did, train for longer"
    " (train.steps), or use a larger stride (data.stride) or frame size."
)


def _doubt(clips: int) -> str:
    """Return the end of a warning that rests on so many clips."""
    if clips >= FEW_CLIPS:
        return ""
    return f" This rests on only {clips} of the clips, so it may be chance: score {FEW_CLIPS} or more to be sure."


def diagnose_tokenizer(sums: np.ndarray, codes: np.ndarray, codebook_size: int) -> list[str]:
    """Return any warning about a tokenizer, given its reconstructions' `sums` and the clips' `codes` [B, F, N]."""
    motion = motion_score(sums)
    if motion is None or motion >= GOOD_MOTION:
        return []
    score = f"Its motion score is {motion:z.2f}, where 1 is perfect and a still picture gets 0."
    fix = TOKENIZER_FIX + _doubt(has_motion(sums).sum())

    # Count frames and not positions: a sparse scene rightly has one background code at most positions.
    moving_codes = codes[has_motion(sums)]
    changes = moving_codes[:, 1:] != moving_codes[:, :-1]  # [clips, F - 1, N]
    changing_frames = changes.any(axis=2).mean()
    used = len(np.unique(codes))
    has_few_codes = used <= FEW_CODES and used < codebook_size
    if has_few_codes or changing_frames < MIN_CHANGING_FRAMES:
        return [
            f"The tokenizer has collapsed: it uses {used} of its {codebook_size} codes for future frames, and they"
            f" change in {changing_frames:.0%} of the frames of clips that move. {score} Most likely what moves is so"
            f" small that leaving it out costs little, and no transformer can bring it back. {fix}"
        ]
    if motion < MIN_TOKENIZER_MOTION:
        return [
            f"The tokenizer loses what moves, even when it is given the true frames. {score} Most likely what moves is"
            " too small or too slow for it, or unlike what it was trained on, and no transformer can bring it back."
            f" {fix}"
        ]
    return []


def diagnose_rollouts(sums: np.ndarray) -> list[str]:
    """Return any warning about the rollouts of a model whose tokenizer is sound, given their `sums`."""
    motion = motion_score(sums)
    if motion is None or motion >= MIN_ROLLOUT_MOTION:
        return []
    return [
        f"The rollouts lose what moves, or put it in the wrong place, though the tokenizer keeps it. Their motion score"
        f" is {motion:z.2f}, where 1 is perfect and a still picture gets 0. Most likely the transformer has not learned"
        " the motion yet: train it for longer (train.steps), or on more episodes. If things move little between"
        " frames, use a larger stride (data.stride). If they have a velocity that the context frames don't show, the"
        " model may still reach goals, as it then observes earlier steps: check with eval.py --plan --env."
        + _doubt(has_motion(sums).sum())
    ]


def diagnose_actions(sums: np.ndarray, shuffled_sums: np.ndarray, psnr: float, shuffled_psnr: float) -> list[str]:
    """Return any warning about a model whose tokenizer is sound, given its scores with true and shuffled actions."""
    motion = motion_score(sums)
    shuffled_motion = motion_score(shuffled_sums)
    if motion is None or shuffled_motion is None:
        return []
    # Either score may show that actions matter. A motion score near 0 is noise, so it is held to a floor.
    needed_gain = MIN_ACTION_GAIN * max(motion, MIN_ROLLOUT_MOTION)
    if motion - shuffled_motion >= needed_gain or psnr - shuffled_psnr >= MIN_ACTION_DECIBELS:
        return []
    return [
        f"The model ignores its actions, so it can't be used to plan: another clip's actions score about as well as the"
        f" true ones (motion {shuffled_motion:z.2f} against {motion:z.2f}, PSNR {shuffled_psnr:.2f} against"
        f" {psnr:.2f}). Most likely it needs longer training (train.steps), or one step changes too little, and it"
        " needs a larger stride (data.stride). Also check that the actions vary, and line up with their frames."
        + _doubt(has_motion(sums).sum())
    ]


def diagnose_states(errors: np.ndarray, repeated_errors: np.ndarray, window: int) -> list[str]:
    """Return any warning about the predicted states, given their `errors` [B, F] and those of repeating the last."""
    error = errors[:, :window].mean()
    repeated = repeated_errors[:, :window].mean()
    if error < repeated or repeated == 0:
        return []
    return [
        f"The predicted states are no better than repeating the last one: their error is {error:.3g} against"
        f" {repeated:.3g}. Train for longer (train.steps), and check that the states line up with the actions."
        + _doubt(len(errors))
    ]
