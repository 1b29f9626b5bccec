"""Recipes that are past a stated limit, and a recording to try them on."""

import shutil

from testkit.recordings import Recording

# Each recipe's YAML, and a part of the error that it must give.
CASES = {
    "a long list": ("episodes: [" + ",".join(["1"] * 500_000) + "]", "over 200,000 values"),
    "a deep list": ("episodes: " + "[" * 500 + "]" * 500, "nests deeper than 32"),
    "many keys": ("\n".join(f"k{n}: 1" for n in range(90_000)), "more keys than the limit of 2,000"),
    "a long sum": ("where: " + "1+" * 2000 + "length > 0", "limited to 250 operations in a row"),
    "a sum just too long": ("where: " + "1+" * 260 + "length > 0", "limited to 250 operations in a row"),
    "a condition that doubles": ("where: (length > 1)" + " BETWEEN true AND true" * 40, "5,000 terms"),
    "huge pictures": ("image_size: 8192", "Make room, or lower --image-size"),
}


def fills_the_disk(folder):
    """A recording whose two cameras would fill the free disk if they were stored at 8192x8192."""
    folder.mkdir(parents=True, exist_ok=True)
    return Recording(folder, (shutil.disk_usage(folder).free // (6 * 8192**2) + 10,))
