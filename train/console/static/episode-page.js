// The episode viewer: the player, the buttons that mark the episode, the correction form, and keyboard shortcuts.
import { apiRoute, read } from "./api.js";
import { correctionCard } from "./correction.js";
import { badge, h, pageUrl } from "./dom.js";
import { episodeUrl, showInListOnReturn } from "./episode-list.js";
import { episodeTitle } from "./format.js";
import { t } from "./language.js";
import { markButtons } from "./marks.js";
import { episodePlayer } from "./player.js";
import { versionIdCode } from "./store-list.js";

const MARK_BY_KEY = { a: "approved", r: "rejected", h: "held_out", u: null };

// `numberText` is the episode's number, from the URL. `markFilter` is the episode list's filter, if it had one, and
// decides which episodes are the previous and the next.
export async function episodePage(signal, storeName, versionId, numberText, markFilter) {
  const route = apiRoute("stores", storeName, versionId, "episodes", numberText);
  const episode = await read(markFilter ? `${route}?mark=${encodeURIComponent(markFilter)}` : route);
  const number = Number(numberText);
  const title = episodeTitle(numberText);
  showInListOnReturn(versionId, number);

  const player = episodePlayer(signal, route, episode);
  const markBar = markButtons(storeName, versionId, number, episode.mark);
  // After a click the button gives up the focus, so that the space bar plays and does not press it again.
  markBar.addEventListener("click", (event) => {
    const isFromPointer = event.detail > 0;
    if (isFromPointer) event.target.blur();
  });

  function neighbourButton(label, neighbourNumber) {
    function open() {
      location.hash = episodeUrl(storeName, versionId, neighbourNumber, markFilter);
    }
    // The class `repeats` exempts a button from the guard against double clicks.
    return h("button.repeats", { disabled: neighbourNumber == null, onclick: open }, label);
  }
  const previousButton = neighbourButton(t("previous"), episode.previous);
  const nextButton = neighbourButton(t("next"), episode.next);

  const navigationKeys = {
    " ": player.togglePlay,
    arrowleft: () => player.moveBy(-1),
    arrowright: () => player.moveBy(1),
    p: () => previousButton.click(),
    n: () => nextButton.click(),
  };
  function onKeyDown(event) {
    const isOnScreen = markBar.isConnected; // until this page has loaded, the keys belong to the one before it
    if (!isOnScreen || !canBeShortcut(event)) return;
    const key = event.key?.toLowerCase();
    if (Object.hasOwn(navigationKeys, key)) {
      event.preventDefault();
      navigationKeys[key]();
    } else if (Object.hasOwn(MARK_BY_KEY, key)) {
      event.preventDefault();
      // A key that was held down while the user paged on must not mark this episode too.
      if (!event.repeat) markBar.press(MARK_BY_KEY[key]);
    }
  }
  addEventListener("keydown", onKeyDown, { signal });

  await player.showStep(0);
  const storeLink = h("a", { href: pageUrl("datasets", storeName, versionId) }, storeName);
  return [
    h("div.row.spread.heading", {},
      h("h1", {}, storeLink, " / ", title, " ", badge(episode.split, t(`split.${episode.split}`))),
      h("div.row", {}, markBar, h("div.pager", {}, previousButton, nextButton)),
    ),
    player.screen,
    correctionCard(route, title, episode, player.visibleFrame),
    player.charts,
    h("p.faint", {},
      [t("version"), " ", versionIdCode(versionId)],
      episode.origin && [" · ", h("span", {}, t("episode.origin", episode.origin))],
      h("span.keys", {}, " · ", t("episode.keys")),
    ),
  ];
}

// False if the key press is meant for the browser, or for the control that has the focus.
function canBeShortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return false;
  if (event.target.matches("select, input:not([type=range])")) return false;
  const pressesFocusedButton = event.key === " " && event.target.matches("button");
  return !pressesFocusedButton;
}
