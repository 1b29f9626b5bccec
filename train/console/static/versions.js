// Chooses among a store's versions, as the server describes them.

// A version that cannot be read is still listed, but with an `error` and without its counts.
export const readableVersions = (store) => store.versions.filter((version) => !version.error);

// The version with the most episodes, or undefined if there is none. In a tie, one that was built from the recording
// wins over one that was derived from another version, because on it every hold-out and cut can still be undone.
export function largestVersion(versions) {
  const byMostEpisodes = (a, b) => b.episodes - a.episodes;
  const byOriginalFirst = (a, b) => Number(a.derived) - Number(b.derived);
  return versions.toSorted((a, b) => byMostEpisodes(a, b) || byOriginalFirst(a, b))[0];
}
