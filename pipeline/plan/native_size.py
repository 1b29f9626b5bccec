"""Finding the size at which each camera was recorded, for --image-size native.

The sizes in a dataset's metadata are too often wrong, so they are read from decoded frames.
"""

import contextlib
from itertools import groupby

from roboshard.errors import SourceError
from roboshard.pipeline.faults import Faults, bad_episodes_error
from roboshard.pipeline.gather.episodes import GatheredEpisodes
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.sources.base import size_of
from roboshard.transforms.geometry import Size


def find_native_sizes(gathered: GatheredEpisodes) -> list[Size]:
    """Return the (height, width) of each stored camera, in order, from the first episode that has its pictures.

    Raises:
        SourceError: No frame can be decoded, or some camera has neither a frame nor a declared size.
    """
    keys = list(gathered.context.schema.stored_cameras.values())
    sizes, faults = _decode_sizes(gathered, len(keys))
    if sizes:
        # A camera that is missing from every episode has no frame, so its declared size has to do.
        declared_sizes = {camera.key: camera.size for camera in gathered.context.description.cameras}
        for position, key in enumerate(keys):
            match declared_sizes.get(key):
                case (int(height), int(width)):
                    sizes.setdefault(position, (height, width))
    if len(sizes) == len(keys):
        return [sizes[position] for position in range(len(keys))]
    if len(faults) == len(gathered.episodes):
        raise bad_episodes_error(faults, len(gathered.episodes), gathered.origins)
    problem = next(iter(faults.values())).detail if faults else "there is no video"
    raise SourceError(f"--image-size native needs one good frame from each camera, but {problem}.")


def _decode_sizes(gathered: GatheredEpisodes, camera_count: int) -> tuple[dict[int, Size], Faults]:
    """Decode the first step of one episode after another, until every camera has shown a picture.

    Returns:
        The sizes that were found, by the camera's position, and the episodes that could not be decoded.
    """
    sizes: dict[int, Size] = {}
    faults: Faults = {}
    for source_index, episodes in groupby(gathered.episodes, lambda episode: episode.source_index):
        with contextlib.closing(gathered.contexts[source_index].source) as source:
            for episode in episodes:
                try:
                    (pictures,) = source.frames(episode.picture_refs[:camera_count], 0, 1, 1)
                except BadEpisode as error:
                    faults[episode.number] = error
                    continue
                for position, picture in enumerate(pictures):
                    if picture is not None:
                        sizes.setdefault(position, size_of(picture))
                if len(sizes) == camera_count:
                    return sizes, faults
    return sizes, faults
