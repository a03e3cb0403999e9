"""Progress bars."""

from collections.abc import Iterable

from tqdm.auto import tqdm


def track_progress[Item](
    items: Iterable[Item], total: int, enabled: bool = True, *, unit: str = "sentences"
) -> Iterable[Item]:
    """Show a progress bar while `items` are consumed, if standard error is a terminal.

    Args:
        items: The iterable to wrap.
        total: The number of items.
        enabled: If false, no bar is shown.
        unit: The plural noun for the items.

    Returns:
        An iterable over the same items.
    """
    return tqdm(items, total=total, unit=f" {unit}", leave=False, disable=None if enabled else True)
