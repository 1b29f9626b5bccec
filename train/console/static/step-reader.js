// Fetches an episode's steps for the player, in chunks, with prefetching and a cache.
import { request } from "./api.js";

const CHUNK_STEPS = 16; // steps in one request
const PREFETCHED_CHUNKS = 2;
const MAX_CACHED_CHUNKS = 24;

// Returns an async function from a step's index to { pictures, instruction, state, action }. `pictures` has a decoded
// Image for each camera, or null where the camera has no video.
export function stepReader(episodeRoute, stepCount) {
  const cache = new Map(); // from a chunk's index to a promise of its steps, oldest first

  async function fetchChunk(index) {
    const steps = await request(`${episodeRoute}/steps?start=${index * CHUNK_STEPS}&count=${CHUNK_STEPS}`);
    return Promise.all(steps.map(withDecodedPictures));
  }

  function getChunk(index) {
    const isInEpisode = index * CHUNK_STEPS < stepCount;
    if (isInEpisode && !cache.has(index)) {
      const chunk = fetchChunk(index);
      chunk.catch(() => cache.delete(index)); // so that the next read tries again
      cache.set(index, chunk);
      if (cache.size > MAX_CACHED_CHUNKS) {
        const [oldestIndex] = cache.keys();
        cache.delete(oldestIndex);
      }
    }
    return cache.get(index);
  }

  return async function readStep(stepIndex) {
    const chunkIndex = Math.floor(stepIndex / CHUNK_STEPS);
    const chunk = getChunk(chunkIndex);
    for (let ahead = 1; ahead <= PREFETCHED_CHUNKS; ahead += 1) getChunk(chunkIndex + ahead);
    const steps = await chunk;
    return steps[stepIndex % CHUNK_STEPS];
  };
}

async function withDecodedPictures(step) {
  return { ...step, pictures: await Promise.all(step.pictures.map(decodeImage)) };
}

async function decodeImage(dataUrl) {
  if (!dataUrl) return null;
  const image = new Image();
  image.src = dataUrl;
  await image.decode();
  return image;
}
