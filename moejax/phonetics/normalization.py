"""The formulas of vowel normalization. They take any leading axes, and run both traced and in NumPy."""

from moejax.core.tree import AnyArray, get_namespace


def compute_bark_differences(formants: AnyArray) -> AnyArray:
    """Normalize each token by the distances between its own formants on the Bark scale.

    Args:
        formants: F1, F2 and F3 in Hz, `(..., 3)`.

    Returns:
        `Z3 - Z1`, which is height, `Z3 - Z2`, which is backness, and `Z2 - Z1`.

    References:
        Syrdal and Gopal (1986); Traunmüller (1990).
    """
    bark = 26.81 * formants / (1960 + formants)
    return bark[..., [2, 2, 1]] - bark[..., [0, 1, 0]]


def compute_formant_spacing(mean_formants: AnyArray, formant_numbers: AnyArray) -> AnyArray:
    """Estimate ΔF, the spacing of the formants of a uniform tube as long as the speaker's vocal tract.

    Args:
        mean_formants: The speaker's mean of each formant, `(..., n_formants)`. NaN is ignored.
        formant_numbers: 1 for F1, and so on, `(n_formants,)`.

    Returns:
        ΔF, by which the speaker's formants are divided.

    References:
        Johnson (2020).
    """
    xp = get_namespace(mean_formants, formant_numbers)
    return xp.nanmean(mean_formants / xp.broadcast_to(xp.asarray(formant_numbers) - 0.5, mean_formants.shape), -1)


def compute_vowel_centroid(close_front: AnyArray, open_vowel: AnyArray) -> AnyArray:
    """Compute the centroid of the speaker's vowel triangle, by the modified method of Watt and Fabricius.

    The third corner is a theoretical back vowel whose F1 and F2 both equal the close front vowel's F1.

    Args:
        close_front: The mean F1 and F2 of a vowel such as FLEECE, `(..., 2)`.
        open_vowel: Those of a vowel such as TRAP. Only its F1 is used.

    Returns:
        The values by which the speaker's F1 and F2 are divided.

    References:
        Watt and Fabricius (2002); Fabricius, Watt and Johnson (2009).
    """
    f1 = (2 * close_front[..., 0] + open_vowel[..., 0]) / 3
    return get_namespace(close_front, open_vowel).stack([f1, close_front.mean(-1)], -1)
